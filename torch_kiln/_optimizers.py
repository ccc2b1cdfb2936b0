"""Hooks around an optimizer's step.

They cut the trace, so that a training loop gives the same graph on every iteration, and they make
the update atomic.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_kiln import _interrupts
from torch_kiln._extension import core
from torch_kiln._replay import observation, updates

_failures_seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # No hook sees a step that raises. PyTorch wraps a class's step for its first instance.
    with_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(  # type: ignore[method-assign, assignment]
        lambda step: _undoing_failures(with_hooks(step))
    )
    for kind in _subclasses_of(Optimizer):
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = _undoing_failures(kind.step)  # type: ignore[method-assign]


def _subclasses_of(kind: type[Optimizer]) -> set[type[Optimizer]]:
    return {kind}.union(*map(_subclasses_of, kind.__subclasses__()))


def _undoing_failures(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def run(self: Optimizer, *args: object, **kwargs: object) -> object:
        if args or kwargs or torch.compiler.is_compiling():
            return run_whole(self, *args, **kwargs)
        if (observed := observation.thread.observation) is not None and _is_ours(self):
            return observed.step(self, run_whole)
        if not updates.can_replay(self):
            return run_whole(self)
        _forget_failed_state(self)
        return updates.replay(self, run_whole)

    def run_whole(self: Optimizer, *args: object, **kwargs: object) -> object:
        # A closure is the user's own code, and its writes are not part of the update.
        if not _is_ours(self) or _has_closure(args, kwargs):
            return step(self, *args, **kwargs)
        begun = set(self.state)
        core.begin_update()
        try:
            return step(self, *args, **kwargs)
        except (MemoryError, RuntimeError) as error:
            if _is_out_of_memory(error):
                for parameter in self.state.keys() - begun:
                    del self.state[parameter]
                core.undo_update()
            raise
        finally:
            core.end_update()

    return run


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_named or any(text in str(error) for text in ("can't allocate memory", "bad_alloc"))


def _has_closure(args: Sequence[object], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args, *kwargs.values())))


def _is_ours(optimizer: Optimizer) -> bool:
    """A step inside a backward pass or under Dynamo is part of a larger graph."""
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() >= 0:
        return False
    return any(p.device.type == "kiln" for group in optimizer.param_groups for p in group["params"])


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _is_ours(optimizer):
        return
    _forget_failed_state(optimizer)
    # A closure is the user's own code, and may run for long.
    if not _has_closure(args[1:], kwargs):
        _interrupts.hold_inside(sys._getframe(1).f_code)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not _is_ours(optimizer):
        return
    try:
        core.end_update()
        core.end_optimizer_step()
    finally:
        _forget_failed_state(optimizer)
        _interrupts.release()


def _forget_failed_state(optimizer: Optimizer) -> None:
    """Drop the state that a failed first step began, so that the next step starts it afresh."""
    failures = core.failure_count()
    if failures == 0 or _failures_seen.get(optimizer) == failures:
        return
    _failures_seen[optimizer] = failures
    for parameter, state in list(optimizer.state.items()):
        if any(torch.is_tensor(value) and core.holds_error(value) for value in state.values()):
            del optimizer.state[parameter]
