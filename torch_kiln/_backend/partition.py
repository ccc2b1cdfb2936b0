"""Splits a graph of ATen operators into segments that can be captured, and the nodes between."""

import contextlib
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from torch_kiln._backend.recording import Recorded, capture
from torch_kiln._backend.rewrites import DECOMPOSITIONS, rewrite
from torch_kiln._backend.split import Boxed, split
from torch_kiln._backend.static_runs import Resized
from torch_kiln._extension import core

_RUN_AT_ONCE = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
    rewrite(module)
    compiled = _compile(module)
    # Dynamo's wrapper of a backward graph copies only the instance's own attributes.
    vars(compiled)["_boxed_call"] = True
    return compiled


def _compile(module: fx.GraphModule) -> Boxed:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    devices = {node: _devices_of(node) for node in calls}
    kiln = next((each for found in devices.values() for each in found if each.type == "kiln"), None)
    if any(
        kiln in devices[node] and len(devices[node]) > 1 for node in calls if _is_recorded(node)
    ):
        return _Lazy(module)
    others = dict.fromkeys(
        each for found in devices.values() for each in found if each.type != "cpu"
    )
    device = kiln or next(filter(core.can_compile_for, others), torch.device("cpu"))
    outside = {node for node in calls if not _can_capture(node) or devices[node] - {device}}
    return _split(module, outside, device)


def _is_recorded(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace in ("aten", "_kiln")
    return node.target in DECOMPOSITIONS.values()


def _tensors_of(node: fx.Node) -> list[Tensor]:
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [value for value in values if isinstance(value, Tensor)]


def _devices_of(node: fx.Node) -> set[torch.device]:
    return {tensor.device for tensor in _tensors_of(node)}


def _can_capture(node: fx.Node) -> bool:
    """Decides what is known before tracing. Recording a segment finds the other cases."""
    if not _is_recorded(node):
        is_arithmetic = "val" in node.meta and not _tensors_of(node)
        is_python = not isinstance(node.target, torch._ops.OperatorBase)
        return node.target is operator.getitem or (is_python and is_arithmetic)
    if any(tensor.layout != torch.strided for tensor in _tensors_of(node)):
        return False
    is_tagged = any(tag in getattr(node.target, "tags", ()) for tag in _RUN_AT_ONCE)
    # Indexing by integers has the tag too, but only a mask gives a data-dependent size.
    return not is_tagged or node.target is torch.ops.aten.index.Tensor


class _Lazy:
    """A graph that mixes CPU and kiln tensors, as an optimizer's step count causes.

    The device records it on each call.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self._run = _boxed(module)
        self._mutates = any(
            node.is_impure(False) for node in module.graph.nodes if _is_recorded(node)
        )

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        results = self._run(args)
        if self._mutates:
            core.end_optimizer_step()
        return results


class _Segment(core.Replayer):
    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__()
        self._module, self._device = module, device
        self._uncaptured: Boxed | None = None
        self._is_split = False
        self._resized = Resized(module, device)

    def record(self, args: list[Any]) -> Recorded | None:
        with torch.no_grad(), torch._C._DisableAutocast():
            try:
                return capture(self._resized, args, self._device)
            except Exception:
                if not self._is_split:
                    self._split_at_refusal(args)
                return None

    def _split_at_refusal(self, args: list[Any]) -> None:
        """The rejected node runs outside any segment from now on, and raises if it was at fault."""
        finder = _RefusalFinder(self._module)
        with contextlib.suppress(Exception):
            capture(finder.run, args, self._device)
        if finder.refused is not None:
            self._uncaptured = _split(self._module, {finder.refused}, self._device)
            self._is_split = True

    def run_uncaptured(self, args: list[Any]) -> Sequence[Any]:
        if self._uncaptured is None:
            self._uncaptured = _boxed(self._module)
        return self._uncaptured(args)


class _RefusalFinder(fx.Interpreter):
    refused: fx.Node | None = None

    def run_node(self, n: fx.Node) -> Any:  # noqa: ANN401
        try:
            return super().run_node(n)
        except Exception:
            self.refused = n
            raise


def _boxed(module: fx.GraphModule) -> Boxed:
    return _split(module, set(module.graph.nodes), torch.device("cpu"))


def _split(module: fx.GraphModule, outside: Collection[fx.Node], device: torch.device) -> Boxed:
    if not outside:
        return _Segment(module, device)
    return split(
        module,
        outside,
        lambda nodes: any(map(_is_recorded, nodes)),
        lambda inner: _Segment(inner, device),
    )
