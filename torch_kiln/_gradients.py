"""Moves a gradient that the program passes to autograd to the device of its tensor.

A script written for the CPU creates such gradients with `torch.ones` or `torch.from_numpy`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from torch_kiln._extension import core
from torch_kiln._frames import inline_only

inline_only(compiles_callees=True)


def accept_cpu_gradients() -> None:
    make_seeds = torch.autograd._make_grads
    run_backward: Callable[..., object] = BackwardCFunction.apply

    @functools.wraps(make_seeds)
    def seeds(outputs: Sequence[Any], grads: Sequence[Any], is_grads_batched: bool) -> object:
        checked = make_seeds(outputs, grads, is_grads_batched)
        if len(grads) == 1 and grads[0] is None:
            return checked
        return tuple(
            core.gradient_on(seed, output.device) if torch.is_tensor(output) else seed
            for output, seed in zip(outputs, checked, strict=False)
        )

    @functools.wraps(run_backward)
    def apply(self: BackwardCFunction, *args: object) -> object:
        return core.beside_inputs(self, run_backward(self, *args))

    torch.autograd._make_grads = seeds  # type: ignore[assignment]
    BackwardCFunction.apply = apply  # type: ignore[method-assign]
