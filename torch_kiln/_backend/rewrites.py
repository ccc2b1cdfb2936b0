"""Replaces what AOTAutograd puts in a graph and Kiln cannot run, or cannot capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims import rng_prims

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
        elif node.target in _ON_THE_DEVICE and _is_on_kiln(node):
            node.target = _ON_THE_DEVICE[node.target]
            is_changed = True
    if is_changed:
        module.recompile()


def _is_on_kiln(node: fx.Node) -> bool:
    values = [each.meta.get("val") for each in node.all_input_nodes]
    devices = [value.device for value in values if isinstance(value, Tensor)]
    devices += [value for value in node.kwargs.values() if isinstance(value, torch.device)]
    return any(device.type == "kiln" for device in devices)
