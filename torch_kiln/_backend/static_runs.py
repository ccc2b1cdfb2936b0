"""Makes a graph cheaper to capture at new sizes.

When a model decodes, few of its operators depend on the length of the cache. The runs of nodes
between them are captured once, and later captures splice those in without running their Python.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils import _pytree as pytree

from torch_kiln._backend.recording import GraphReplayer, Recorded
from torch_kiln._backend.split import Boxed, split

# A shorter run costs as much to splice in as to record.
_SHORTEST_RUN = 8
# Most graphs see few sizes.
_FIRST_SPLIT_CAPTURE = 4


def _is_symbolic(node: fx.Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("example_value", node.meta.get("val")))
    return has_free_symbols(
        [
            each
            for each in values
            if isinstance(each, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
        ]
    )


class _Run(GraphReplayer):
    """It is keyed by its arguments like any capture, so a wrong guess only costs time."""

    def record(self, args: list[Any]) -> Recorded | None:
        recorded = self._try_capture(self._module.forward, args)
        if recorded is None:
            return None
        has_nested = any(isinstance(each, Tensor) for each in pytree.tree_leaves(recorded[2]))
        return None if has_nested else recorded


class Resized:
    """The graph as a function that is only called to be captured."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        self._module, self._device = module, device
        self._calls = 0
        self._with_runs: Boxed | None = None

    def __call__(self, *args: object) -> Sequence[Any]:
        self._calls += 1
        if self._calls == _FIRST_SPLIT_CAPTURE:
            self._with_runs = self._split()
        results: Sequence[Any] = (
            self._with_runs(list(args)) if self._with_runs else self._module.forward(*args)
        )
        return results

    def _split(self) -> Boxed | None:
        symbolic = set(filter(_is_symbolic, self._module.graph.nodes))
        if not symbolic:
            return None
        outside = {
            node
            for node in self._module.graph.nodes
            if node.op == "call_module" or not symbolic.isdisjoint((node, *node.all_input_nodes))
        }
        return split(
            self._module,
            outside,
            lambda nodes: len(nodes) >= _SHORTEST_RUN,
            lambda inner: _Run(inner, self._device),
        )
