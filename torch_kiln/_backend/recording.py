"""Captures a graph for one signature of its arguments."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, fx

from torch_kiln._extension import core
from torch_kiln._tracing import record

Recorded = tuple[core.Capture, list[Tensor], list[object | EllipsisType]]


def capture(
    function: Callable[..., Sequence[Any]], args: Sequence[Any], device: torch.device
) -> Recorded:
    """Returns the capture, the tensors that it takes after those in `args`, and the function's
    results with an ellipsis for each tensor."""
    if any(arg.device != device for arg in args if isinstance(arg, Tensor)):
        raise RuntimeError(f"an argument is not on {device}")
    tracer = core.Tracer(device)
    shown = [tracer.placeholder(arg) if isinstance(arg, Tensor) else arg for arg in args]
    results, part = record(tracer, lambda: function(*shown))
    inputs = [arg for arg in shown if isinstance(arg, Tensor)]
    outputs = [result for result in results if isinstance(result, Tensor)]
    # A constant that is only returned has been seen by no operator.
    for output in outputs:
        tracer.origin(output)
    outside = tracer.outside_tensors()
    others = [... if isinstance(result, Tensor) else result for result in results]
    return tracer.capture(part, inputs + outside, outputs), outside, others


class GraphReplayer(core.Replayer):
    """Runs the graph as it is for a signature that cannot be captured."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__()
        self._module, self._device = module, device

    def _try_capture(
        self, function: Callable[..., Sequence[Any]], args: list[Any]
    ) -> Recorded | None:
        try:
            return capture(function, args, self._device)
        except Exception:
            return None

    def run_uncaptured(self, args: list[Any]) -> Sequence[Any]:
        results: Sequence[Any] = self._module.forward(*args)
        return results
