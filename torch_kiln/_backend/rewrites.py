"""Replaces what AOTAutograd puts in a graph and Kiln cannot run, capture or fuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._prims import rng_prims

from torch_kiln._extension import core

aten = torch.ops.aten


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


def _convert(tensor: Tensor, dtype: torch.dtype) -> object:
    return aten._to_copy.default(tensor, dtype=dtype)


def _batch_norm_in_training(*args: Any) -> tuple[Tensor, ...]:  # noqa: ANN401
    statistics = [each.clone() for each in args[3:5]]
    return *aten.native_batch_norm.default(*args[:3], *statistics, *args[5:]), *statistics


def _batch_norm_in_evaluation(*args: object) -> object:
    return aten.native_batch_norm.default(*args[:5], False, *args[5:])


def _batch_norm_without_statistics(*args: object) -> object:
    return aten.native_batch_norm.default(*args[:3], None, None, *args[3:])


# In terms of the operators that eager PyTorch calls, which are those that Kiln fuses.
DECOMPOSITIONS: dict[object, Callable[..., object]] = {
    torch.ops.prims.convert_element_type.default: _convert,
    aten._native_batch_norm_legit_functional.default: _batch_norm_in_training,
    aten._native_batch_norm_legit_no_training.default: _batch_norm_in_evaluation,
    aten._native_batch_norm_legit.no_stats: _batch_norm_without_statistics,
}


def rewrite(module: fx.GraphModule) -> None:
    is_changed = False
    for node in module.graph.nodes:
        table = _ON_THE_DEVICE if node.target in _ON_THE_DEVICE else DECOMPOSITIONS
        if node.target in table and (table is DECOMPOSITIONS or _is_on_kiln(node)):
            node.target = table[node.target]
            is_changed = True
    if is_changed:
        module.recompile()


def _is_on_kiln(node: fx.Node) -> bool:
    values = [each.meta.get("val") for each in node.all_input_nodes]
    devices = [value.device for value in values if isinstance(value, Tensor)]
    devices += [value for value in node.kwargs.values() if isinstance(value, torch.device)]
    return any(device.type == "kiln" for device in devices)
