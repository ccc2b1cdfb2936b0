"""The ways to run a workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Runner:
    device: Callable[[], torch.device] = lambda: torch.device("cpu")
    compile: Callable[[Function], Function] = lambda function: function
    # A cold start of a minute is too dear to repeat, and too long for noise to matter.
    repeats_cold_start: bool = True


def kiln_device() -> torch.device:
    # Imported here so that the other runners' memory does not include Kiln's.
    import torch_kiln

    return torch_kiln.device()


REFERENCE = "eager"
RUNNERS = {
    REFERENCE: Runner(),
    "inductor": Runner(compile=torch.compile, repeats_cold_start=False),
    "kiln": Runner(device=kiln_device),
}
