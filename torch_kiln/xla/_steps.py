"""The ends of steps, and the closures that run there."""

import atexit
import collections
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch_kiln
from torch_kiln import _regions
from torch_kiln._extension import core
from torch_kiln.xla import _replicas

_Closure = Callable[[], object]
_MAX_BACKLOG = 100


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.closures: list[_Closure] = []
        self.async_closures: list[_Closure] = []
        self.is_background = False


_thread = _ThisThread()


class _Background:
    """One thread, which runs asynchronous closures in order. Python joins it at exit."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pool = ThreadPoolExecutor(1, "step closures", self._mark_thread)
        self._backlog: collections.deque[Future[object]] = collections.deque()
        self._lock = threading.Lock()

    @staticmethod
    def _mark_thread() -> None:
        _thread.is_background = True

    def start(self, closure: _Closure) -> None:
        self._backlog.append(self._pool.submit(closure))

    def collect(self, keep: int) -> None:
        """Wait until at most `keep` closures are unfinished, and raise the oldest error."""
        if _thread.is_background:
            return
        with self._lock:
            while self._backlog and (len(self._backlog) > keep or self._backlog[0].done()):
                error = self._backlog[0].exception()
                self._backlog.popleft()
                if error is not None:
                    raise RuntimeError(f"an asynchronous step closure raised {error!r}") from error


_background = _Background()
os.register_at_fork(after_in_child=_background.reset)
atexit.register(_background.collect, 0)


def add_step_closure(
    closure: Callable[..., object], args: Sequence[object] = (), run_async: bool = False
) -> None:
    pending = _thread.async_closures if run_async else _thread.closures
    pending.append(functools.partial(closure, *args))


def has_closures() -> bool:
    return bool(_thread.closures or _thread.async_closures)


def _run_closures() -> None:
    # If this raises, the step's own closures stay for the next one.
    _background.collect(_MAX_BACKLOG)
    background, _thread.async_closures = _thread.async_closures, []
    closures, _thread.closures = _thread.closures, []
    for closure in background:
        _background.start(closure)
    for closure in closures:
        closure()


def finish_closures() -> None:
    _background.collect(0)


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    torch_kiln.sync()
    _run_closures()


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    finish_closures()
    torch_kiln.wait_device_ops()


class _Step(_regions.Scope):
    def _choose_region(self) -> core.Region:
        # An earlier step's closures must not see this one's writes.
        if has_closures():
            sync()
        # A collective is part of XLA's graph but cuts Kiln's, so replicas cannot enforce the
        # limits.
        if any(self._promises) and _replicas.world_size() > 1:
            return step()._region
        return super()._choose_region()

    def _finish(self) -> None:
        _run_closures()


def step() -> _Step:
    return _Step("step()", "", False, None)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: object = None,
) -> Callable[..., Any]:
    scope = _Step.at(sys._getframe(1), name, full_graph, max_different_graphs)
    return scope if f is None else scope(f)
