"""The ways to run a workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Overheads:
    plans: int
    plan_seconds: float
    cut_seconds: float  # planning, compiling and running
    shape_probes: int


@dataclass(frozen=True)
class Runner:
    device: Callable[[], torch.device] = lambda: torch.device("cpu")
    compile: Callable[[Function], Function] = lambda function: function
    # A cold start of a minute is too dear to repeat, and too long for noise to matter.
    repeats_cold_start: bool = True
    # Another process has run the workload before, with the same cache folder.
    has_warm_disk: bool = False
    # Totals since the process began.
    overheads: Callable[[], Overheads | None] = lambda: None


def kiln_device() -> torch.device:
    # Imported here so that the other runners' memory does not include Kiln's.
    import torch_kiln

    return torch_kiln.device()


def kiln_overheads() -> Overheads:
    from torch_kiln.metrics import counter_value, metric_data

    def seconds(*names: str) -> float:
        return sum(data[1] for data in map(metric_data, names) if data) / 1e9

    return Overheads(
        counter_value("PlanBuild") or 0,
        seconds("PlanTime"),
        seconds("PlanTime", "CompileTime", "ExecuteTime"),
        counter_value("ShapeProbe") or 0,
    )


REFERENCE = "eager"
RUNNERS = {
    REFERENCE: Runner(),
    "inductor": Runner(compile=torch.compile, repeats_cold_start=False),
    "kiln": Runner(device=kiln_device, overheads=kiln_overheads),
    "kiln-warm": Runner(device=kiln_device, has_warm_disk=True),
}
