"""Captures Dynamo's graph as it is, where nothing needs AOTAutograd.

Writes then stay in place instead of becoming copies, and a call passes through no wrapper.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_kiln._backend.recording import GraphReplayer, Recorded
from torch_kiln._backend.static_runs import Resized
from torch_kiln._extension import core
from torch_kiln._tracing import storage_of

# Making a module logs its use, and transformers makes some in each forward pass.
_WITHOUT_VALUE = (operator.setitem, torch._C._log_api_usage_once)


def compile_directly(
    module: fx.GraphModule, args: list[Any]
) -> Callable[..., Sequence[Any]] | None:
    """None for a graph that has a gradient, returns views, or cannot be captured whole."""
    tensors: list[Any] = [arg for arg in args if not isinstance(arg, int)]
    is_simple = (
        all(
            type(each) in (Tensor, torch.nn.Parameter) and core.is_capturable(each)
            for each in tensors
        )
        and len({tensor.device for tensor in tensors}) == 1
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and all(map(_only_computes, module.graph.nodes))
    )
    if not is_simple:
        return None
    graph = _Graph(module, tensors[0].device)
    if graph.record(args) is None:
        return None
    return lambda *args: graph(list(args))


def _only_computes(node: fx.Node) -> bool:
    """A node without a value changes state, such as the grad mode, and a replay would not."""
    if not node.op.startswith("call"):
        return True
    has_value = node.meta.get("example_value") is not None
    is_known = has_value or node.target in _WITHOUT_VALUE or "_foreach_" in str(node.target)
    return is_known and not isinstance(node.target, torch._ops.HigherOrderOperator)


class _Graph(GraphReplayer):
    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module, device)
        self._resized = Resized(module, device)

    def record(self, args: list[Any]) -> Recorded | None:
        return self._try_capture(self._run_checked, args)

    def _run_checked(self, *args: object) -> Sequence[Any]:
        """A replay's outputs alias as these do, but autograd does not see them as views."""
        results = self._resized(*args)
        tensors = {id(each): each for each in (*args, *results) if isinstance(each, Tensor)}
        if len(set(map(storage_of, tensors.values()))) < len(tensors):
            raise RuntimeError("outputs are views of inputs, or of each other")
        if any(tensor.requires_grad for tensor in tensors.values()):
            raise RuntimeError("a gradient starts inside the graph")
        return results
