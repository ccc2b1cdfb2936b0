"""The ways to run a workload."""

import ctypes
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import engines

Function = Callable[..., Any]


@dataclass(frozen=True)
class Overheads:
    plans: int
    plan_seconds: float
    cut_seconds: float  # planning, compiling and running
    shape_probes: int
    cuts: int = 0
    replayed_calls: int = 0

    def since(self, earlier: "Overheads") -> "Overheads":
        return Overheads(*map(operator.sub, astuple(self), astuple(earlier)))


@dataclass(frozen=True)
class Runner:
    # Runs first in each process.
    set_up: Callable[[], None] = lambda: None
    device: Callable[[], torch.device] = lambda: torch.device("cpu")
    # Of the model alone, and of the whole step with its loss and its optimizer.
    compile: Callable[[Function], Function] = lambda function: function
    compile_step: Callable[[Function], Function] = lambda function: function
    optimizer_options: Mapping[str, bool] = field(default_factory=dict)
    # Ends a step's timer: it returns the result on the host, once that is computed.
    finish: Function = torch.Tensor.cpu
    is_jax: bool = False
    # Runs an exported model instead of PyTorch.
    engine: engines.Engine | None = None
    replays: bool = False
    # Modules from the `bench` extra.
    needs: tuple[str, ...] = ()
    # A cold start of a minute is too expensive to repeat, and too long for noise to matter.
    repeats_cold_start: bool = True
    # Another process has run the workload before, with the same cache folder.
    has_warm_disk: bool = False
    # Totals since the process began.
    overheads: Callable[[], Overheads | None] = lambda: None


def keep_pages() -> None:
    """Makes glibc's malloc reuse freed memory of any size instead of returning it to the system."""
    trim_threshold, mmap_count = -1, -4
    for option, value in ((trim_threshold, -1), (mmap_count, 0)):
        if not ctypes.CDLL(None).mallopt(option, value):
            raise OSError(f"mallopt refused option {option}")


def keep_to_one_core() -> None:
    """XLA counts the cores that it may use, and shares even small operators among them."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def freeze_weights() -> None:
    import torch._inductor.config

    torch._inductor.config.freezing = True


def kiln_device() -> torch.device:
    # Imported here so that the other runners' memory does not include Kiln's.
    import torch_kiln

    return torch_kiln.device()


def kiln_replay(step: Function) -> Function:
    import torch_kiln

    return torch_kiln.compile(step, is_fn_pure=True)


def kiln_overheads() -> Overheads:
    from torch_kiln.metrics import counter_value, metric_data

    def seconds(*names: str) -> float:
        return sum(data[1] for data in map(metric_data, names) if data) / 1e9

    return Overheads(
        counter_value("PlanBuild") or 0,
        seconds("PlanTime"),
        seconds("PlanTime", "CompileTime", "ExecuteTime"),
        counter_value("ShapeProbe") or 0,
        counter_value("ExecuteComputation") or 0,
        counter_value("ReplayedCall") or 0,
    )


def exporting(engine: engines.Engine, module: str) -> Runner:
    needs = ("onnx", module)
    return Runner(engine=engine, finish=np.asarray, needs=needs, repeats_cold_start=False)


JAX = Runner(
    finish=operator.methodcaller("block_until_ready"),
    is_jax=True,
    needs=("jax", "optax"),
    repeats_cold_start=False,
)
REFERENCE = "eager"
RUNNERS = {
    REFERENCE: Runner(),
    "eager-fused": Runner(optimizer_options={"fused": True}, repeats_cold_start=False),
    "eager-malloc": Runner(set_up=keep_pages, repeats_cold_start=False),
    "inductor": Runner(compile=torch.compile, repeats_cold_start=False),
    "inductor-max": Runner(
        set_up=freeze_weights,
        compile=partial(torch.compile, mode="max-autotune"),
        repeats_cold_start=False,
    ),
    "inductor-step": Runner(compile_step=torch.compile, repeats_cold_start=False),
    "inductor-step-cpp": Runner(
        compile_step=partial(torch.compile, options={"cpp_wrapper": True}), repeats_cold_start=False
    ),
    "jax": JAX,
    "jax-one-core": replace(JAX, set_up=keep_to_one_core),
    "onnxruntime": exporting(partial(engines.onnx_runtime, engines.exported), "onnxruntime"),
    "onnxruntime-fused": exporting(partial(engines.onnx_runtime, engines.fused), "onnxruntime"),
    "openvino": exporting(engines.open_vino, "openvino"),
    "kiln": Runner(device=kiln_device, overheads=kiln_overheads),
    "kiln-backend": Runner(
        compile=partial(torch.compile, backend="kiln"), repeats_cold_start=False
    ),
    "kiln-replay": Runner(
        device=kiln_device, compile_step=kiln_replay, replays=True, overheads=kiln_overheads
    ),
    "kiln-warm": Runner(device=kiln_device, has_warm_disk=True),
}
