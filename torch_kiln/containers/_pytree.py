"""Containers as PyTorch's pytrees.

A tree is often rebuilt from leaves of another batch shape: `scan` and `vmap` take a dimension away
and add one. So the context holds no sizes, only how many dimensions of the shortest child lie
beyond the batch, and the batch shape is read off the new children. Where a container has no tensor
to read it from, the context holds the shape as well.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import MappingKey, register_pytree_node

from torch_kiln._frames import inline_only
from torch_kiln.containers._shapes import Shape
from torch_kiln.containers._tree import Tree

inline_only()

Context = tuple[tuple[str, ...], tuple[tuple[str, Any], ...], int, Shape | None]


def register(cls: type[Tree]) -> None:
    register_pytree_node(
        cls,
        _flatten,
        lambda children, context: _unflatten(cls, children, context),
        flatten_with_keys_fn=_flatten_with_keys,
    )


def _is_hollow(child: object) -> bool:
    return isinstance(child, Tree) and all(_is_hollow(each) for each in child._data.values())


def _shapes(children: Iterable[Any]) -> list[Shape]:
    # A pytree's leaves may be anything, as in `tree_map(lambda leaf: leaf.dtype, tree)`.
    shaped = [child for child in children if isinstance(child, (Tensor, Tree))]
    return [tuple(child.shape) for child in shaped if not _is_hollow(child)]


def _flatten(tree: Tree) -> tuple[list[Any], Context]:
    children = list(tree._data.values())
    spare = min([len(shape) for shape in _shapes(children)], default=tree.ndim) - tree.ndim
    needs_shape = not children or any(_is_hollow(child) for child in children)
    static = tuple(tree._static.items())
    return children, (tuple(tree._data), static, spare, tree._shape if needs_shape else None)


def _flatten_with_keys(tree: Tree) -> tuple[list[tuple[Any, Any]], Context]:
    return [(MappingKey(key), child) for key, child in tree._data.items()], _flatten(tree)[1]


def _unflatten(cls: type[Tree], children: Iterable[Any], context: Context) -> Tree:
    keys, static, spare, recorded = context
    data = dict(zip(keys, children, strict=True))
    old_shape = () if recorded is None else recorded
    shapes = _shapes(data.values())
    shape = _common_prefix(shapes, spare) if shapes else old_shape
    for key in keys:
        if _is_hollow(data[key]):
            extra = data[key]._shape[len(old_shape) :]
            data[key] = data[key]._map(lambda leaf: leaf, shape + extra)
    return object.__new__(cls)._fill(data, dict(static), shape, None)


def _common_prefix(shapes: list[Shape], spare: int) -> Shape:
    rank = max(min([len(shape) for shape in shapes]) - spare, 0)
    for dim in range(rank):
        if any(shape[dim] != shapes[0][dim] for shape in shapes):
            return shapes[0][:dim]
    return shapes[0][:rank]
