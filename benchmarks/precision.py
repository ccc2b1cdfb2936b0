"""Makes a runner run a workload's model in bfloat16. The workload's code stays as it is."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.runners import Function, Runner


def with_bfloat16_model(runner: Runner) -> Runner:
    def in_bfloat16(value: object) -> object:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.bfloat16() if is_float else value

    def prepare(model: nn.Module) -> Function:
        forward = runner.compile(model.bfloat16())
        return lambda **inputs: forward(**{key: in_bfloat16(each) for key, each in inputs.items()})

    return replace(runner, compile=prepare)


def with_autocast(runner: Runner) -> Runner:
    def prepare(model: nn.Module) -> Function:
        return torch.autocast(runner.device().type, torch.bfloat16)(runner.compile(model))

    return replace(runner, compile=prepare)
