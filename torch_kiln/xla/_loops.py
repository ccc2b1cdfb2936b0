"""`scan` and the other loops of `experimental`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import torch_kiln

_Body = Callable[[Any, Any], tuple[Any, Any]]


class _NotCallableError(TypeError, ValueError):
    """Kiln raises the first for this, and PyTorch/XLA the second."""


def scan(
    fn: _Body, init: object, xs: object, partition_fn: object = None, is_fn_pure: bool = False
) -> tuple[Any, Any]:
    if not callable(fn):
        raise _NotCallableError(f"scan: fn must be callable, not {type(fn).__name__}")
    # In PyTorch/XLA, a body's `carry += x` does not reach `init`.
    carry = pytree.tree_map_only(Tensor, Tensor.clone, init)
    return torch_kiln.scan(fn, carry, xs, is_fn_pure=is_fn_pure)


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: object,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> object:
    return torch_kiln.scan_layers(layers, input_data, is_layer_pure=is_layer_pure)


def tree_flatten_none(pytree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves other than None, and a function that puts others in their places."""
    leaves, spec = torch.utils._pytree.tree_flatten(pytree)
    gaps = [leaf is None for leaf in leaves]

    def unflatten(values: Iterable[Any]) -> Any:
        rest = iter(values)
        return spec.unflatten([None if is_gap else next(rest) for is_gap in gaps])

    return [leaf for leaf in leaves if leaf is not None], unflatten


def value_and_grad_partitioned(
    fn: _Body, init: object, xs: object, partition_fn: object = None, is_fn_pure: bool = True
) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """One step of a scan as `forward`, `alias_input` and `backward`.

    `backward` runs `fn` again. So the activations are the carry, the generator's state if `fn`
    drew from it, and `x`.
    """
    generator = torch.get_device_module("kiln")
    carry_leaves, make_carry = tree_flatten_none(init)
    x_leaves, make_x = tree_flatten_none(xs)
    carry_count = len(carry_leaves)
    wants_gradient = [each.is_floating_point() for each in carry_leaves]
    wants_gradient += [each.requires_grad for each in x_leaves]

    def call(leaves: Sequence[Tensor]) -> tuple[Any, Any]:
        copies = [each.clone() for each in leaves]
        return fn(make_carry(copies[:carry_count]), make_x(copies[carry_count:]))

    def forward(carry: Any, x: Any) -> tuple[Any, Any]:
        leaves, state = tree_flatten_none((carry, x))[0], generator.get_rng_state()
        next_carry, y = call(leaves)
        drawn = [] if state.equal(generator.get_rng_state()) else [state]
        return next_carry, (y, (*leaves[:carry_count], *drawn))

    def alias_input(partial_activations: Sequence[Tensor], xs: Any) -> tuple[Tensor, ...]:
        return (*partial_activations, *tree_flatten_none(xs)[0])

    def backward(carry: Any, x: tuple[Any, Sequence[Tensor]]) -> tuple[Any, Any]:
        seeds, saved = tree_flatten_none((carry, x[0]))[0], list(x[1])
        with torch.random.fork_rng([0], device_type="kiln"), torch.enable_grad():
            if len(saved) > len(wants_gradient):
                generator.set_rng_state(saved.pop(carry_count))
            pairs = zip(saved, wants_gradient, strict=True)
            leaves = [each.detach().requires_grad_(wanted) for each, wanted in pairs]
            seeded = zip(tree_flatten_none(call(leaves))[0], seeds, strict=True)
            total: Any = sum((result * seed.detach()).sum() for result, seed in seeded)
            inputs = [each for each in leaves if each.requires_grad]
            found = iter(torch.autograd.grad(total, inputs, materialize_grads=True))
        gradients = [next(found) if wanted else None for wanted in wants_gradient]
        return make_carry(gradients[:carry_count]), make_x(gradients[carry_count:])

    return forward, alias_input, backward


def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[Tensor],
    model: torch.nn.Module,
    *carried_tensors: Tensor,
) -> Any:
    """Adds the gradient of the mean loss over dimension 0, and returns that loss."""
    if not all(isinstance(each, Tensor) and each.dim() > 0 for each in iterable_tensors):
        raise ValueError("iterable_tensors must be tensors with at least one dimension")
    lengths = [len(each) for each in iterable_tensors]
    if len(set(lengths)) != 1 or lengths[0] == 0:
        raise ValueError(f"iterable_tensors must have one length above 0, but have {lengths}")
    total: Any = 0
    carried = [each.detach().clone() for each in carried_tensors]
    for rows in zip(*iterable_tensors, strict=True):
        result = train_step(*(each.detach() for each in rows), *carried)
        loss, *rest = result if carried else [result]
        share = loss / lengths[0]
        share.backward()
        total, carried = total + share.detach(), [each.detach() for each in rest]
    return (total, *carried) if carried else total


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[Any],
    additional_inputs: Sequence[Any] | None = None,
) -> list[Any]:
    while cond_fn(*carried_inputs, *additional_inputs or ()):
        carried_inputs = body_fn(*carried_inputs, *additional_inputs or ())
    return list(carried_inputs)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[..., Any], *input_value: Any) -> list[Any]:
    """Returns the count of iterations that are left, and then the values."""
    count = upper - lower
    iterations = max(int(count), 0)
    for _ in range(iterations):
        result = body_fun(*input_value)
        input_value = tuple(result) if isinstance(result, tuple | list) else (result,)
    return [count - iterations, *input_value]
