"""Replays the built-in optimizers' steps outside pure functions, since their Python is half of a
small model's step. The operators join the pending trace, as if that Python had run."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_kiln._extension import core
from torch_kiln._replay import optimizers
from torch_kiln._replay.actions import Reason
from torch_kiln._replay.learner import Learner
from torch_kiln._replay.specialization import Recording

# A short program should not pay for observations.
_FIRST_OBSERVED_STEP = 8


class _UpdateLearner(Learner):
    """The user did not ask for this replay, so it never warns."""

    is_update = True

    def __init__(self) -> None:
        super().__init__("", "", contextlib.nullcontext())
        self._steps = 0

    def __call__(
        self, function: Callable[..., object], args: Any, kwargs: Any, due: Recording | None
    ) -> object:
        self._steps += 1
        if self._steps >= _FIRST_OBSERVED_STEP and _runs_only_stock_code(*args):
            return super().__call__(function, args, kwargs, due)
        return function(*args)

    def _log(self, reason: Reason) -> None:
        pass

    def _warn(self, reason: Reason) -> None:
        pass


_learners: weakref.WeakKeyDictionary[Optimizer, _UpdateLearner] = weakref.WeakKeyDictionary()


def _runs_only_stock_code(optimizer: Optimizer) -> bool:
    has_modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack() > 0
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    are_plain = all(
        type(each) in (Tensor, nn.Parameter) and each.device.type == "kiln" for each in parameters
    )
    return are_plain and not has_modes and optimizers.is_followed(optimizer)


def can_replay(optimizer: Optimizer) -> bool:
    """A profile should show the step."""
    return type(optimizer) in optimizers.FOLLOWED and not torch._C._autograd._profiler_enabled()


def replay(optimizer: Optimizer, step: Callable[[Optimizer], object]) -> object:
    learner = _learners.get(optimizer) or _learners.setdefault(optimizer, _UpdateLearner())
    return core.replay(learner.recordings, learner, step, (optimizer,), {})
