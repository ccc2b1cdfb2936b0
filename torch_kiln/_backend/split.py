"""Groups a graph's nodes into segments.

No node moves past one that stays outside the segments, so side effects keep their order.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import fx

# It takes a list, and empties it so that each argument is freed after its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]


def split(
    module: fx.GraphModule,
    outside: Collection[fx.Node],
    is_worth_segment: Callable[[list[fx.Node]], bool],
    make_segment: Callable[[fx.GraphModule], Boxed],
) -> Boxed:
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
        if is_outside or not is_worth_segment(nodes):
            for node in nodes:
                values[node] = graph.node_copy(node, values.__getitem__)
            continue
        inner, inputs, outputs = _extract(module, nodes)
        # A statement of its own, after which only the list refers to what the segment uses last.
        box = graph.call_function(_box, tuple(values[node] for node in inputs))
        name = f"_segment_{len(segments)}"
        segments.append(make_segment(inner))
        results = graph.call_function(_call, (graph.create_node("get_attr", name), box))
        for at, node in enumerate(outputs):
            values[node] = graph.call_function(operator.getitem, (results, at))
    graph.node_copy(module.graph.output_node(), values.__getitem__)

    attributes = {f"_segment_{at}": segment for at, segment in enumerate(segments)}
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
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
