"""`step()` and `compile()`: regions of a program that are cut at both ends."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, Self, TypeVar, overload

from torch_kiln._extension import core
from torch_kiln._replay import replaying

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# A `with compile(...)` in a loop makes a new object per iteration, yet must remember its graphs.
_shared_region = functools.lru_cache(maxsize=1024)(core.Region)


class Scope:
    """A context manager, and a decorator."""

    def __init__(
        self,
        name: str | None,
        site: str,
        full_graph: bool,
        limit: int | None,
        is_shared: bool = True,
        is_fn_pure: bool = False,
    ) -> None:
        self._name = name
        self._is_fn_pure = is_fn_pure
        self._promises = (full_graph, limit)
        self._region = (_shared_region if is_shared else core.Region)(name or site, *self._promises)

    @classmethod
    def at(
        cls,
        caller: FrameType,
        name: str | None,
        full_graph: bool,
        limit: int | None,
        is_fn_pure: bool = False,
    ) -> Self:
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise ValueError(f"max_different_graphs must be None or at least 1, got {limit!r}")
        site = f"the block at {caller.f_code.co_filename!a}, line {caller.f_lineno},"
        return cls(name, site, bool(full_graph), limit, is_fn_pure=bool(is_fn_pure))

    __enter__ = core.enter_scope
    __exit__ = core.exit_scope

    def _choose_region(self) -> core.Region:
        """Runs before the region is entered."""
        if self._is_fn_pure:
            raise TypeError("is_fn_pure needs a function or a module: a `with` block always runs")
        return self._region

    def _finish(self) -> None:
        """Runs after the region has ended without an error."""

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if not callable(function):
            raise TypeError(f"expected a function or a module, got {type(function).__name__}")
        name = getattr(function, "__qualname__", type(function).__name__)
        scope = type(self)(self._name, name, *self._promises, is_shared=self._name is not None)
        if self._is_fn_pure:
            return replaying(function, self._name or name, scope)

        @functools.wraps(function, updated=())
        def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with scope:
                return function(*args, **kwargs)

        return wrapper


def step() -> Scope:
    """Cut the trace on entry and exit, and not after an optimizer's step in between."""
    return Scope("step()", "", False, None)


@overload
def compile(
    f: None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    *,
    is_fn_pure: bool = False,
) -> Scope: ...


@overload
def compile(
    f: Callable[_Arguments, _Result],
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    *,
    is_fn_pure: bool = False,
) -> Callable[_Arguments, _Result]: ...


def compile(
    f: Callable[_Arguments, _Result] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    *,
    is_fn_pure: bool = False,
) -> Callable[_Arguments, _Result] | Scope:
    """Like `step()`, with limits that raise a RuntimeError when they are exceeded.

    With `full_graph`, nothing may cut the trace inside. `max_different_graphs` bounds the graphs
    over all runs of `f`, of a `with` statement, or of everything that has the same `name`.

    `is_fn_pure` promises that `f` runs the same operators for arguments of the same shapes. After a
    few calls it is replayed, and its Python no longer runs.
    """
    scope = Scope.at(sys._getframe(1), name, full_graph, max_different_graphs, is_fn_pure)
    return scope if f is None else scope(f)
