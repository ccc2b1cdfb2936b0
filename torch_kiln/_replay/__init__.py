"""`compile(f, is_fn_pure=True)`: calls that run a recording instead of the function's Python."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from torch_kiln._explain import calls
from torch_kiln._extension import core
from torch_kiln._replay.code import is_fixed
from torch_kiln._replay.learner import Learner

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _line_of(function: object) -> str:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)  # type: ignore[arg-type]
    if code is None or is_fixed(code.co_filename):
        return core.user_line() or "its call"
    return f"{code.co_filename}:{code.co_firstlineno}"


def replaying(
    function: Callable[_Arguments, _Result], name: str, region: AbstractContextManager[None]
) -> Callable[_Arguments, _Result]:
    """Calls that are not replayed run inside `region`."""
    learner = Learner(name, _line_of(function), region)
    recordings = learner.recordings

    @functools.wraps(function, updated=())
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        # Dynamo would trace the learner.
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        if calls.logs:
            return learner.replay_and_log(function, args, kwargs)  # type: ignore[return-value]
        return core.replay(recordings, learner, function, args, kwargs)  # type: ignore[return-value]

    return wrapper
