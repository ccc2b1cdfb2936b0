"""`utils.utils`: fake data, the environment, and small helpers."""

import contextlib
import functools
import os
import shutil
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

_Print = Callable[..., object]


class _Repeater:
    """An iterator, which each `for` starts afresh."""

    def __init__(self, count: int) -> None:
        self._length, self._taken = count, 0

    def _make(self) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (self._make() for _ in range(self._length))

    def __next__(self) -> Any:
        if self._taken >= self._length:
            raise StopIteration
        self._taken += 1
        return self._make()

    next = __next__


class SampleGenerator(_Repeater):
    def __init__(self, data: Any, sample_count: int) -> None:
        super().__init__(sample_count)
        self._data = data

    def _make(self) -> Any:
        return self._data


class FnDataGenerator(_Repeater):
    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        super().__init__(count)
        self._label, self._draw, self._sizes = func, gen_tensor, (batch_size, *(dims or [1]))

    def _make(self) -> Any:
        return (data := self._draw(*self._sizes)), self._label(data)


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    if (text := os.environ.get(name)) is None:
        return defval
    try:
        return int(text) != 0 if type is bool else type(text)
    except ValueError as error:
        raise ValueError(f"the variable {name} cannot be {text!r}: {error}") from None


def check_env_flag(name: str, default: str = "") -> bool:
    text = os.environ.get(name, default)
    return int(text) > 0 if text.isdecimal() else text == "true"


class Cleaner:
    """Calls `func` when it is dropped."""

    def __init__(self, func: Callable[[], object]) -> None:
        weakref.finalize(self, func)


class TmpFolder:
    def __init__(self) -> None:
        self.name = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


class LazyProperty:
    def __init__(self, gen_fn: Callable[[], Any]) -> None:
        self._make = gen_fn

    @functools.cached_property
    def value(self) -> Any:
        return self._make()


def as_list(t: Any) -> Sequence[Any]:
    return t if isinstance(t, list | tuple) else [t]


def list_copy_append(ilist: Iterable[Any], item: Any) -> list[Any]:
    return [*ilist, item]


def shape(inputs: Any) -> list[int]:
    if not isinstance(inputs, list | tuple):
        return []
    inner = {tuple(shape(each)) for each in inputs}
    if len(inner) > 1:
        raise ValueError(f"the items have different shapes: {sorted(inner)}")
    return [len(inputs), *next(iter(inner), ())]


def flatten_nested_tuple(inputs: Any) -> tuple[Any, ...]:
    if not isinstance(inputs, list | tuple):
        return (inputs,)
    return tuple(leaf for each in inputs for leaf in flatten_nested_tuple(each))


def null_print(*args: object, **kwargs: object) -> None:
    pass


def eprint(*args: object, **kwargs: Any) -> None:
    print(*args, **kwargs, file=sys.stderr)


def get_print_fn(debug: object = None) -> _Print:
    return eprint if (check_env_flag("DEBUG") if debug is None else debug) else null_print


class TimedScope:
    def __init__(self, msg: str = "", printfn: _Print | None = eprint) -> None:
        self._prefix, self._print, self._has_failed = msg, printfn or get_print_fn(), False

    def set_error(self, error: object) -> None:
        self._has_failed = error is not None

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._has_failed:
            self._print(f"{self._prefix}{(time.perf_counter() - self._start) * 1000:.3f}ms")


def timed(fn: Callable[[], Any], msg: str = "", printfn: _Print | None = eprint) -> Any:
    with TimedScope(msg, printfn):
        return fn()


def get_free_tcp_ports(n: int = 1) -> list[int]:
    """All are held at once, so that they differ."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(n)]
        return [each.getsockname()[1] for each in servers]


def parallel_work(num_workers: int, fn: Callable[..., Any], *args: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(num_workers) as pool:
        return list(pool.map(fn, *args))
