"""Reading and writing along batch dimensions."""

import operator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch.fx.experimental.symbolic_shapes import guard_or_false

from torch_kiln._frames import inline_only
from torch_kiln.containers._errors import Path, expected, kind, raise_at, sizes
from torch_kiln.containers._shapes import Shape, broadcasts_to, over_events
from torch_kiln.containers._tree import Tree, check_tensors

inline_only()

Items = tuple[Any, ...]
AnyTree = TypeVar("AnyTree", bound=Tree)

_ALL = slice(None)


def read(tree: AnyTree, index: Any) -> AnyTree:
    items: list[Any] = []
    for item in _resolve(index, tree._shape):
        # Finding a mask's positions needs its values, so do that once and not for every leaf.
        items += item.nonzero().unbind(1) if _is_mask(item) and item.ndim else (item,)
    # PyTorch reads a lone item faster than a tuple of one.
    return _read(tree, items[0] if len(items) == 1 else tuple(items), ())


def _read(tree: AnyTree, index: Any, path: Path) -> AnyTree:
    data = {}
    for key, child in tree._data.items():
        if isinstance(child, Tensor):
            try:
                data[key] = child[index]
            except Exception as error:
                raise_at((*path, key), error)
        else:
            data[key] = _read(child, index, (*path, key))
    if not data:
        return tree._like(data, _selected_shape(tree._shape, index))
    # Indexing leaves the event dimensions last, so any result shows the new batch shape.
    shape = tuple(data[key].shape)
    return tree._like(data, shape[: len(shape) - child.ndim + len(tree._shape)])


def write(tree: Tree, index: Any, value: Any) -> None:
    """Everything that can fail for one leaf and not for another comes before the first write."""
    # The index and the value are copied because either may be a view of what is overwritten.
    items = tuple(
        [
            item.clone() if isinstance(item, Tensor) else item
            for item in _resolve(index, tree._shape)
        ]
    )
    if not isinstance(value, (Tree, Tensor, int, float, complex)):
        raise TypeError(expected((), f"a {kind(tree)}, a Tensor or a number", kind(value)))
    _check_selection(tree._shape, items, value.shape if isinstance(value, (Tree, Tensor)) else ())
    must_match_dtype = any(
        isinstance(item, bool) or _is_mask(item) or (isinstance(item, Tensor) and item.ndim > 0)
        for item in items
    )

    def prepare(leaf: Tensor, *peers: Tensor) -> tuple[Tensor, Tensor]:
        for item in items:
            if (
                isinstance(item, Tensor)
                and item.device.type != "cpu"
                and item.device != leaf.device
            ):
                raise RuntimeError(expected((), f"an index on {leaf.device}", str(item.device)))
        event = leaf.shape[tree.ndim :]
        if isinstance(value, Tree):
            check_tensors(peers)
            source, found = peers[0], peers[0].shape[value.ndim :]
            if len(found) != len(event) or not broadcasts_to(found, event):
                raise ValueError(expected((), f"the event shape {sizes(event)}", sizes(found)))
        elif isinstance(value, Tensor):
            source = over_events(value, len(event))
        else:
            source = leaf.new_full((), value)
        if must_match_dtype and source.ndim > 0 and source.dtype != leaf.dtype:
            raise TypeError(expected((), str(leaf.dtype), str(source.dtype)))
        source = source.to(leaf.device, leaf.dtype, copy=True)
        obstacle = _obstacle_to_writing(leaf, source)
        if obstacle is not None:
            raise RuntimeError(expected((), "a tensor that can be written in place", obstacle))
        return leaf, source

    def commit(pair: tuple[Tensor, Tensor]) -> None:
        pair[0][items] = pair[1]

    pairs = tree._map(prepare, tree._shape, (value,) if isinstance(value, Tree) else ())
    pairs._map(commit, tree._shape)


def _resolve(index: Any, shape: Shape) -> Items:
    """An index that means the same on a leaf as on a tensor of the batch shape."""
    items = [_as_item(item) for item in index] if isinstance(index, tuple) else [_as_item(index)]
    taken = 0
    for item in items:
        taken += _dims_taken(item)
    if taken > len(shape):
        wanted = f"an index of at most {len(shape)} dimensions for the batch shape {sizes(shape)}"
        raise IndexError(expected((), wanted, str(taken)))

    resolved: list[Any] = []
    dim, has_ellipsis = 0, False
    for item in items:
        if item is Ellipsis:
            if has_ellipsis:
                raise IndexError(expected((), "at most one ... in an index", "more"))
            has_ellipsis = True
            resolved += [_ALL] * (len(shape) - taken)
            dim += len(shape) - taken
            continue
        end = dim + _dims_taken(item)
        # A size that came from a mask is unknown to Dynamo, which then checks when the graph runs.
        if type(item) is int and (
            guard_or_false(item >= shape[dim]) or guard_or_false(item < -shape[dim])
        ):
            wanted = f"an index within dimension {dim} of the batch shape {sizes(shape)}"
            raise IndexError(expected((), wanted, str(operator.index(item))))
        if _is_mask(item) and tuple(item.shape) != shape[dim:end]:
            wanted = f"a mask of shape {sizes(shape[dim:end])}"
            raise IndexError(expected((), wanted, sizes(item.shape)))
        resolved.append(item)
        dim = end
    return tuple(resolved)


def _as_item(item: Any) -> Any:
    if isinstance(item, (int, slice, Tensor, torch.SymInt)) or item is None or item is Ellipsis:
        return item
    if isinstance(item, (list, tuple, range, np.ndarray, np.bool_)):
        tensor = torch.as_tensor(item)
        return tensor if tensor.numel() or _is_mask(tensor) else tensor.long()
    if isinstance(item, np.integer):
        return operator.index(item)
    wanted = "a key, or an index of integers, slices, None, ..., tensors and masks"
    raise TypeError(expected((), wanted, kind(item)))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _dims_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if _is_mask(item) else 1


def _selected_shape(shape: Shape, index: Any) -> Shape:
    """Indexes a dummy tensor that has no memory, which also checks the bounds."""
    items = index if isinstance(index, tuple) else (index,)
    device = torch.device("cpu")
    for item in items:
        if isinstance(item, Tensor) and item.device.type != "cpu":
            device = item.device
    return tuple(torch.zeros((), dtype=torch.bool, device=device).expand(shape)[index].shape)


def _check_selection(shape: Shape, items: Items, value_shape: Shape) -> None:
    """PyTorch finds an index out of range only after it has written the ones before."""
    if any(_is_mask(item) for item in items):
        # Counting would wait for the mask. A wrong count fails the first write before it begins.
        dim = 0
        for item in items:
            if isinstance(item, Tensor) and not _is_mask(item):
                _selected_shape(shape[dim : dim + 1], item)
            dim += _dims_taken(item)
        return
    selected = _selected_shape(shape, items)
    if not broadcasts_to(value_shape, selected):
        wanted = f"a value whose batch shape broadcasts to {sizes(selected)}"
        raise ValueError(expected((), wanted, sizes(value_shape)))


def _obstacle_to_writing(leaf: Tensor, source: Tensor) -> str | None:
    if leaf.layout != torch.strided:
        return f"one of layout {leaf.layout}"
    if any(step == 0 and size > 1 for size, step in zip(leaf.shape, leaf.stride(), strict=True)):
        return "an expanded one: clone() it first" if leaf.numel() else None
    if torch.compiler.is_compiling():
        # Dynamo cannot ask what follows. It meets these errors while tracing, before any write.
        return None
    if leaf.is_inference() and not torch.is_inference_mode_enabled():
        return "an inference tensor outside inference mode"
    if not (torch.is_grad_enabled() and (leaf.requires_grad or source.requires_grad)):
        return None
    if leaf._base is not None and _get_creation_meta(leaf) != CreationMeta.DEFAULT:
        return "a view from split, unbind or no_grad, which autograd refuses: clone() it first"
    if leaf.requires_grad and (leaf if leaf._base is None else leaf._base).is_leaf:
        return "a leaf of autograd that requires grad, or a view of one"
    return None
