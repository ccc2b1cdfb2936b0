"""The training step that these workloads share."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.networks import Batch
from benchmarks.runners import Runner
from benchmarks.steps import Step, training

# High enough for a wrong gradient to show in the next losses.
RATE = 1e-2


def fitting(
    runner: Runner,
    model: nn.Module,
    loss_of: Callable[..., Tensor],
    batches: Iterable[Batch],
    rate: float = RATE,
) -> Step:
    """`loss_of` takes the model, and then a batch."""
    forward = runner.compile(model.to(runner.device()))
    descent = partial(torch.optim.SGD, model.parameters(), lr=rate)
    return training(runner, descent, partial(loss_of, forward), batches)
