"""Tells PyTorch the shapes, gradients and order of the operators in csrc/embedding/."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from torch_kiln._extension import core

_NAMESPACE = "kiln_embedding"
_WITHOUT_RESULT = ("update", "step", "drop_gradients", "prefetch", "flush")
_registration = threading.Lock()


def device_of(*tensors: Tensor | None) -> torch.device:
    """As the dispatcher chooses: any other device wins over the CPU."""
    devices = [tensor.device for tensor in tensors if tensor is not None]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def _lookup_shapes(
    handle: Tensor,
    anchor: Tensor,
    lr: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    features: int,
    width: int,
    is_pooled: bool,
    kept_dim: int,
) -> tuple[Tensor, Tensor]:
    # Bad arguments get their error from the kernel, the same as without a compiler.
    samples = (torch.sym_max(offsets.numel(), 1) - 1) // features
    device = device_of(anchor, indices, offsets, weights)
    empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
    return empty(samples if is_pooled else indices.numel(), width), empty(indices.numel(), kept_dim)


def _sample_weight_gradient_shape(
    handle: Tensor, gradient: Tensor, indices: Tensor, offsets: Tensor, rows: Tensor
) -> Tensor:
    return gradient.new_empty(indices.numel())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:  # noqa: ANN401
    handle, _, lr, indices, offsets, weights, *_ = inputs
    rows = output[1]
    ctx.mark_non_differentiable(rows)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(handle, lr, indices, offsets, weights, rows)


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # noqa: ANN401
    if torch.is_grad_enabled():
        raise RuntimeError(
            "TableBatchedEmbeddingBags updates its rows during backward, so that pass cannot be "
            "differentiated: create_graph=True is not supported"
        )
    handle, lr, indices, offsets, weights, rows = ctx.saved_tensors
    operators = torch.ops.kiln_embedding
    for_weights = None
    if gradient is not None and weights is not None and ctx.needs_input_grad[5]:
        for_weights = operators.sample_weight_gradient(handle, gradient, indices, offsets, rows)
        for_weights = for_weights.to(weights)
    if gradient is not None and ctx.needs_input_grad[1]:
        operators.update(handle, gradient, lr, indices, offsets, weights)
    return None, None, None, None, None, for_weights, None, None, None, None


@functools.cache
def _register() -> torch.library.Library:
    core.register_embedding_operators()
    library = torch.library.Library(_NAMESPACE, "FRAGMENT")
    shapes: dict[str, Any] = {
        "lookup": _lookup_shapes,
        "sample_weight_gradient": _sample_weight_gradient_shape,
    } | dict.fromkeys(_WITHOUT_RESULT, lambda *arguments: None)
    for name, function in shapes.items():
        torch.library.register_fake(f"{_NAMESPACE}::{name}", function, lib=library)
    # A compiler neither drops, repeats nor reorders an operator that has an effect.
    for name in ("lookup", *_WITHOUT_RESULT):
        library._register_effectful_op(f"{_NAMESPACE}::{name}", EffectType.ORDERED)
    torch.library.register_autograd(
        f"{_NAMESPACE}::lookup", _backward, setup_context=_save, lib=library
    )
    return library


def register() -> None:
    """Not done on import, which changes nothing in PyTorch."""
    with _registration:
        _register()
