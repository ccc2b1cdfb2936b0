"""`scan`: a loop over the first dimension of a pytree."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_kiln._scan.body import device_to_capture, warn_uncaptured
from torch_kiln._scan.loop import CarryChangesDtypeError, Loop, Step
from torch_kiln._scan.trees import Tree, length_of, split_result

_Carry = TypeVar("_Carry")


def scan(
    fn: Callable[[_Carry, Any], tuple[_Carry, Any]],
    init: _Carry,
    xs: object,
    *,
    reverse: bool = False,
    is_fn_pure: bool = False,
) -> tuple[_Carry, Any]:
    """Call `carry, y = fn(carry, x)` for each `x` along dimension 0 of `xs`.

    Returns the last carry and the stacked `y`. All three are pytrees of tensors and None. With
    `reverse`, the last `x` comes first, and each `y` stays at the position of its `x`.

    `is_fn_pure` promises that `fn` runs the same operators on every iteration, and that its Python
    has no side effects. It is then captured, with its backward pass, and repeated without Python.
    """
    if not callable(fn):
        raise TypeError(f"scan: fn must be callable, not {type(fn).__name__}")
    carry, inputs = Tree.of("carry", init), Tree.of("xs", xs)
    if length_of(inputs) == 0:
        return init, _no_outputs(fn, carry, inputs).value()
    run = _run_captured if is_fn_pure else _run_each_iteration
    carry, ys = run(fn, carry, inputs, bool(reverse))
    return carry.value(), ys.value()


def _run_each_iteration(fn: Step, carry: Tree, xs: Tree, reverse: bool) -> tuple[Tree, Tree]:
    order = slice(None, None, -1 if reverse else 1)
    ys: list[Tree] = []
    for x in list(zip(*(leaf.unbind() for leaf in xs.tensors), strict=True))[order]:
        next_carry, y = split_result(fn(carry.value(), xs.around(x).value()))
        carry = carry.matched(next_carry)
        tree = ys[0].matched(y) if ys else Tree.of("y", y)
        # A later iteration may write to the memory of this one's y.
        ys.append(tree.around([leaf.clone() for leaf in tree.tensors]))
    columns = zip(*(y.tensors for y in ys[order]), strict=True)
    return carry, ys[0].around([torch.stack(column) for column in columns])


def _run_captured(
    fn: Step, carry: Tree, xs: Tree, reverse: bool, unsettled: int = 0
) -> tuple[Tree, Tree]:
    device = device_to_capture(carry.tensors + xs.tensors)
    if device is None:
        return _run_each_iteration(fn, carry, xs, reverse)
    try:
        loop = Loop(fn, carry, xs, device)
        loop.finish()
    except Exception as error:
        reason = error.with_traceback(None)
    else:
        return loop.run(length_of(xs), reverse)

    # Under autocast, a float32 carry often comes back from the first iteration in lower precision.
    if isinstance(reason, CarryChangesDtypeError) and unsettled < len(carry.tensors):
        first, rest = (slice(-1, None), slice(-1)) if reverse else (slice(1), slice(1, None))
        carry, head = _run_each_iteration(fn, carry, _sliced(xs, first), reverse)
        if length_of(xs) == 1:
            return carry, head
        carry, tail = _run_captured(fn, carry, _sliced(xs, rest), reverse, unsettled + 1)
        parts = (tail, head) if reverse else (head, tail)
        columns = zip(*(part.tensors for part in parts), strict=True)
        return carry, head.around([torch.cat(column) for column in columns])

    # If the fault is the function's own, this raises it as a loop would.
    result = _run_each_iteration(fn, carry, xs, reverse)
    warn_uncaptured("scan: fn ran on every iteration, since it", reason, stacklevel=3 + unsettled)
    return result


def _sliced(xs: Tree, rows: slice) -> Tree:
    return xs.around([leaf[rows] for leaf in xs.tensors])


def _no_outputs(fn: Step, carry: Tree, xs: Tree) -> Tree:
    """Only a call of `fn` tells what `y` would be. A tracer keeps that from having any effect."""
    one_iteration = xs.around([leaf.new_zeros((1, *leaf.shape[1:])) for leaf in xs.tensors])
    if (device := device_to_capture(carry.tensors + xs.tensors)) is not None:
        with contextlib.suppress(Exception), torch.no_grad():
            y = Loop(fn, carry, one_iteration, device).y
            return y.around([leaf.new_empty((0, *leaf.shape)) for leaf in y.tensors])
    _, ys = _run_each_iteration(
        fn, carry.around([leaf.clone() for leaf in carry.tensors]), one_iteration, False
    )
    return _sliced(ys, slice(0))
