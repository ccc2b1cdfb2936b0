"""Operations on several containers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils.collate import collate

from torch_kiln._frames import inline_only
from torch_kiln.containers import _shapes
from torch_kiln.containers._errors import expected, kind, sizes
from torch_kiln.containers._tree import Tree, check_tensors

inline_only()

AnyTree = TypeVar("AnyTree", bound=Tree)


def check_same_batch(first: Tree, others: Sequence[Any], free_dim: int | None = None) -> None:
    for other in others:
        if not isinstance(other, Tree):
            raise TypeError(expected((), f"a {kind(first)}", kind(other)))
        wanted = first._shape
        if free_dim is not None and other.ndim == first.ndim:
            wanted = (*wanted[:free_dim], other._shape[free_dim], *wanted[free_dim + 1 :])
        if other._shape != wanted:
            raise ValueError(expected((), f"the batch shape {sizes(wanted)}", sizes(other._shape)))


def _first(trees: Sequence[AnyTree]) -> AnyTree:
    if not isinstance(trees[0], Tree):
        raise TypeError(expected((), "only containers", kind(trees[0])))
    return trees[0]


def stack(tensors: Sequence[AnyTree], dim: int = 0) -> AnyTree:
    first, others = _first(tensors), tensors[1:]
    check_same_batch(first, others)
    dim = _shapes.batch_dim(dim, first.ndim + 1)
    shape = (*first._shape[:dim], len(tensors), *first._shape[dim:])

    def stack_leaves(*leaves: Tensor) -> Tensor:
        check_tensors(leaves)
        return torch.stack(leaves, dim)

    return first._map(stack_leaves, shape, others)


def cat(tensors: Sequence[AnyTree], dim: int = 0) -> AnyTree:
    first, others = _first(tensors), tensors[1:]
    dim = _shapes.batch_dim(dim, first.ndim)
    check_same_batch(first, others, dim)
    length = sum([tree._shape[dim] for tree in tensors])

    def cat_leaves(*leaves: Tensor) -> Tensor:
        # PyTorch skips a leaf of shape (0,), whatever the others' shape.
        _check_event_ranks(leaves, first.ndim)
        return torch.cat(leaves, dim)

    return first._map(cat_leaves, (*first._shape[:dim], length, *first._shape[dim + 1 :]), others)


def collate_trees(batch: Sequence[AnyTree], *, collate_fn_map: Any) -> AnyTree:
    """As `stack`, but a data loader's worker puts the results straight into shared memory."""
    first, others = batch[0], batch[1:]
    check_same_batch(first, others)
    shape = (len(batch), *first._shape)
    return first._map(lambda *leaves: collate(leaves, collate_fn_map=collate_fn_map), shape, others)


def where(condition: Any, input: Any, other: Any) -> Any:
    return elementwise(torch.where, condition, input, other)


def elementwise(function: Callable[..., Tensor], *operands: Any) -> Any:
    """Batch shapes broadcast, and a tensor among the operands has batch dimensions only."""
    shape: _shapes.Shape = ()
    for operand in operands:
        if isinstance(operand, (Tree, Tensor)):
            shape = _shapes.broadcast(shape, tuple(operand.shape))
        elif isinstance(operand, np.ndarray) and operand.ndim > 0:
            # PyTorch would broadcast it against the event dimensions.
            raise TypeError(expected((), "a container, a Tensor or a number", kind(operand)))
    trees = [_expanded(operand, shape) for operand in operands if isinstance(operand, Tree)]

    def on_leaves(*leaves: Tensor) -> Tensor:
        _check_event_ranks(leaves, len(shape))
        remaining = list(leaves)
        event_rank = leaves[0].ndim - len(shape)
        arguments = []
        for operand in operands:
            if isinstance(operand, Tensor):
                arguments.append(_shapes.over_events(operand, event_rank))
            else:
                arguments.append(remaining.pop(0) if isinstance(operand, Tree) else operand)
        return function(*arguments)

    return trees[0]._map(on_leaves, shape, trees[1:])


def _expanded(tree: Tree, shape: _shapes.Shape) -> Tree:
    if tree._shape == shape:
        return tree
    return tree._map(lambda leaf: leaf.expand(*shape, *leaf.shape[tree.ndim :]), shape)


def _check_event_ranks(leaves: Sequence[Tensor], rank: int) -> None:
    """PyTorch would broadcast one leaf's batch dimension against another's event dimension."""
    check_tensors(leaves)
    for leaf in leaves[1:]:
        if leaf.ndim != leaves[0].ndim:
            wanted = f"an event shape like {sizes(leaves[0].shape[rank:])}"
            raise ValueError(expected((), wanted, sizes(leaf.shape[rank:])))
