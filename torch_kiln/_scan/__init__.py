"""`scan`: a loop over the first dimension of a pytree."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_kiln._scan.trees import Tree, length_of, split_result

_Carry = TypeVar("_Carry")
_Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    fn: Callable[[_Carry, Any], tuple[_Carry, Any]],
    init: _Carry,
    xs: object,
    *,
    reverse: bool = False,
    is_fn_pure: bool = False,
) -> tuple[_Carry, Any]:
    """Call `carry, y = fn(carry, x)` for each `x` along dimension 0 of `xs`.

    Returns the last carry and the stacked `y`. All three are pytrees of tensors and None.
    """
    carry, inputs = Tree.of("carry", init), Tree.of("xs", xs)
    if length_of(inputs) == 0:
        return init, _no_outputs(fn, carry, inputs)
    return _loop(fn, carry, inputs, reverse)


def _loop(fn: _Step, carry: Tree, xs: Tree, reverse: bool) -> tuple[Any, Any]:
    order = slice(None, None, -1 if reverse else 1)
    ys: list[Tree] = []
    for x in list(zip(*(leaf.unbind() for leaf in xs.tensors), strict=True))[order]:
        next_carry, y = split_result(fn(carry.rebuild(carry.tensors), xs.rebuild(x)))
        carry = carry.matched(next_carry)
        ys.append(ys[0].matched(y) if ys else Tree.of("y", y))
    columns = zip(*(y.tensors for y in ys[order]), strict=True)
    return carry.rebuild(carry.tensors), ys[0].rebuild(map(torch.stack, columns))


def _no_outputs(fn: _Step, carry: Tree, xs: Tree) -> object:
    x = xs.rebuild(leaf.new_zeros(leaf.shape[1:]) for leaf in xs.tensors)
    next_carry, y = split_result(fn(carry.rebuild(carry.tensors), x))
    carry.matched(next_carry)
    ys = Tree.of("y", y)
    return ys.rebuild(leaf.new_empty((0, *leaf.shape)) for leaf in ys.tensors)
