"""Splits a graph of ATen operators into segments that can be captured, and the nodes between.

Nothing moves past a node that stays outside, so effects keep their order.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from torch_kiln._backend.recording import Recorded, capture
from torch_kiln._backend.rewrites import DECOMPOSITIONS, rewrite
from torch_kiln._extension import core

# It takes a list, and empties it so that each argument is freed after its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]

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
    if any(kiln in devices[node] and len(devices[node]) > 1 for node in calls if _is_aten(node)):
        return _Lazy(module)
    device = kiln or torch.device("cpu")
    outside = {node for node in calls if not _can_capture(node) or devices[node] - {device}}
    return _split(module, outside, device)


def _is_aten(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace == "aten"
    return node.target in DECOMPOSITIONS.values()


def _tensors_of(node: fx.Node) -> list[Tensor]:
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [value for value in values if isinstance(value, Tensor)]


def _devices_of(node: fx.Node) -> set[torch.device]:
    return {tensor.device for tensor in _tensors_of(node)}


def _can_capture(node: fx.Node) -> bool:
    """What is known beforehand. A segment finds the rest when it is recorded."""
    if not _is_aten(node):
        is_arithmetic = "val" in node.meta and not _tensors_of(node)
        is_python = not isinstance(node.target, torch._ops.OperatorBase)
        return node.target is operator.getitem or (is_python and is_arithmetic)
    if any(tensor.layout != torch.strided for tensor in _tensors_of(node)):
        return False
    is_tagged = any(tag in getattr(node.target, "tags", ()) for tag in _RUN_AT_ONCE)
    # Indexing by integers has the tag too, but only a mask makes it wait.
    return not is_tagged or node.target is torch.ops.aten.index.Tensor


class _Lazy:
    """A graph that mixes CPU and kiln tensors, as an optimizer's count of steps makes it. The
    device records it on each call."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._run = _boxed(module)
        self._mutates = any(node.is_impure(False) for node in module.graph.nodes if _is_aten(node))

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

    def record(self, args: list[Any]) -> Recorded | None:
        with torch.no_grad(), torch._C._DisableAutocast():
            try:
                return capture(self._module.forward, args, self._device)
            except Exception:
                if not self._is_split:
                    self._split_at_refusal(args)
                return None

    def _split_at_refusal(self, args: list[Any]) -> None:
        """The node that was refused runs by itself from now on, and raises if it was at fault."""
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
    graph = fx.Graph()
    args = graph.placeholder("args")
    values = {
        node: graph.call_function(operator.getitem, (args, at))
        for at, node in enumerate(module.graph.find_nodes(op="placeholder"))
    }
    graph.call_method("clear", (args,))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = graph.node_copy(node)

    segments: list[Boxed] = []
    for is_outside, nodes in _runs(module.graph, outside):
        if is_outside or not any(map(_is_aten, nodes)):
            for node in nodes:
                values[node] = graph.node_copy(node, values.__getitem__)
            continue
        inner, inputs, outputs = _extract(module, nodes)
        # A statement of its own, after which only the list refers to what the segment uses last.
        box = graph.call_function(_box, tuple(values[node] for node in inputs))
        name = f"_segment_{len(segments)}"
        segments.append(_Segment(inner, device))
        results = graph.call_function(_call, (graph.create_node("get_attr", name), box))
        for at, node in enumerate(outputs):
            values[node] = graph.call_function(operator.getitem, (results, at))
    graph.node_copy(module.graph.output_node(), values.__getitem__)

    attributes = {f"_segment_{at}": segment for at, segment in enumerate(segments)}
    for node in module.graph.find_nodes(op="get_attr"):
        attributes[node.target] = operator.attrgetter(node.target)(module)
    return _Schedule(fx.GraphModule(attributes, graph))


def _box(*values: object) -> list[object]:
    return list(values)


def _call(segment: Boxed, args: list[Any]) -> Sequence[Any]:
    return segment(args)


class _Schedule:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        results: Sequence[Any] = self._module.forward(args)
        return results


def _runs(graph: fx.Graph, outside: Collection[fx.Node]) -> Iterator[tuple[bool, list[fx.Node]]]:
    """The calls in order, in runs that are all outside or all not. An item of a node's result goes
    with that node, so that only tensors and numbers pass between runs."""

    def with_items(node: fx.Node) -> list[fx.Node]:
        items = [user for user in node.users if is_item(user) and user.args[0] is node]
        return [node, *itertools.chain.from_iterable(map(with_items, items))]

    def is_item(node: fx.Node) -> bool:
        return node.target is operator.getitem and [each.op for each in node.all_input_nodes] == [
            "call_function"
        ]

    calls = [node for node in graph.nodes if node.op.startswith("call") and not is_item(node)]
    for is_outside, nodes in itertools.groupby(calls, outside.__contains__):
        yield is_outside, [each for node in nodes for each in with_items(node)]


def _extract(
    module: fx.GraphModule, nodes: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """A module of these nodes, the nodes that are its inputs, and those that are its outputs."""
    members = set(nodes)
    used = (each for node in nodes for each in node.all_input_nodes)
    inputs = list(dict.fromkeys(each for each in used if each not in members))
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    graph = fx.Graph()
    values = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
    for node in nodes:
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(values[node] for node in outputs))
    return fx.GraphModule({}, graph), inputs, outputs
