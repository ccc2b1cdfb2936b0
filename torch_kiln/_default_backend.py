"""Sends a graph of kiln tensors to Kiln's backend when `torch.compile` names none.

Inductor cannot generate code for the device. Other graphs still go to it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree


def route_kiln_graphs() -> None:
    wrapper = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(
        self: Any,  # noqa: ANN401
        module: torch.fx.GraphModule,
        inputs: Sequence[object],
        **options: Any,  # noqa: ANN401
    ) -> object:
        if not _uses_kiln(module):
            return inductor(self, module, inputs, **options)
        from torch_kiln._backend import backend

        return backend(module, inputs)

    wrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]


def _uses_kiln(module: torch.fx.GraphModule) -> bool:
    values = pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(each, torch.Tensor) and each.device.type == "kiln" for each in values)
