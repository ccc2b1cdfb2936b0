"""Hooks around an optimizer's step: the cut that gives a training loop the same graph on every
turn, and what keeps an update whole."""

import sys
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_kiln import _interrupts
from torch_kiln._extension import core

_failures_seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _is_ours(optimizer: Optimizer) -> bool:
    """A step that a backward pass or Dynamo takes is part of something larger."""
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() >= 0:
        return False
    return any(p.device.type == "kiln" for group in optimizer.param_groups for p in group["params"])


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _is_ours(optimizer):
        return
    _forget_failed_state(optimizer)
    # A closure is the user's own code, and may run for long.
    if not any(map(callable, (*args[1:], *kwargs.values()))):
        _interrupts.hold_inside(sys._getframe(1).f_code)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not _is_ours(optimizer):
        return
    try:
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
