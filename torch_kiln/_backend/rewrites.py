"""Replaces what AOTAutograd puts in a graph and Kiln cannot run, or cannot capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims import rng_prims
from torch.utils import _pytree as pytree

from torch_kiln._extension import core


def _run_and_save_rng_state(
    op: Callable[..., Any], *args: object, **kwargs: object
) -> tuple[Tensor, Any]:
    return core.default_generator().get_state(), op(*args, **kwargs)


def _run_with_rng_state(
    state: Tensor, op: Callable[..., object], *args: object, **kwargs: object
) -> object:
    generator = core.default_generator()
    present = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(present)


# Checkpointing recomputes dropout through these, which know only PyTorch's own devices.
_ON_THE_DEVICE: dict[object, Callable[..., Any]] = {
    rng_prims.run_and_save_rng_state: _run_and_save_rng_state,
    rng_prims.run_with_rng_state: _run_with_rng_state,
}


def rewrite(module: fx.GraphModule) -> None:
    is_changed = False
    for node in module.graph.nodes:
        if node.target is torch.ops.prims.convert_element_type.default:
            node.target = torch.ops.aten._to_copy.default
            node.args, node.kwargs = node.args[:1], {"dtype": node.args[1]}
            is_changed = True
        elif node.target in _ON_THE_DEVICE and _gives_kiln_tensor(node):
            node.target = _ON_THE_DEVICE[node.target]
            is_changed = True
    if is_changed:
        module.recompile()


def _gives_kiln_tensor(node: fx.Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("val"))
    return any(isinstance(value, Tensor) and value.device.type == "kiln" for value in values)
