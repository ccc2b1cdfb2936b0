"""Arithmetic on batch shapes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_kiln._frames import inline_only
from torch_kiln.containers._errors import Path, expected, sizes

inline_only()

Shape = tuple[int, ...]


def from_arguments(arguments: tuple[Any, ...]) -> Shape:
    """Both `view(2, 3)` and `view((2, 3))`."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], (tuple, list))
    return tuple(arguments[0]) if is_packed else arguments


def batch_dim(dim: int, rank: int) -> int:
    """A negative `dim` counts from the last batch dimension, and not from a leaf's last."""
    if not -rank <= dim < rank:
        wanted = f"from {-rank} to {rank - 1}" if rank else "but the batch shape is ()"
        raise IndexError(expected((), f"a batch dimension {wanted}", str(dim)))
    return dim + rank if dim < 0 else dim


def check_prefix(shape: Sequence[int], batch: Shape, path: Path) -> None:
    if len(shape) < len(batch) or tuple(shape[: len(batch)]) != batch:
        wanted = f"a shape that starts with the batch shape {sizes(batch)}"
        raise ValueError(expected(path, wanted, sizes(shape)))


def reshaped(old: Shape, new: Shape) -> Shape:
    """Resolves -1 here, since a leaf without elements would leave it ambiguous."""
    count = math.prod(old)
    known = [size for size in new if size != -1]
    rest = math.prod(known)
    if all(size >= 0 for size in known):
        if len(known) == len(new) and rest == count:
            return new
        if len(known) == len(new) - 1 and rest != 0 and count % rest == 0:
            return tuple([count // rest if size == -1 else size for size in new])
    wanted = f"a shape with as many elements as the batch shape {sizes(old)}"
    raise ValueError(expected((), wanted, sizes(new)))


def expanded(old: Shape, new: Shape) -> Shape:
    added = len(new) - len(old)
    if added >= 0:
        kept = zip(old, new[added:], strict=True)
        result = (*new[:added], *[before if after == -1 else after for before, after in kept])
        if all(size >= 0 for size in result) and broadcasts_to(old, result):
            return result
    wanted = f"a shape to which the batch shape {sizes(old)} expands"
    raise ValueError(expected((), wanted, sizes(new)))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    if len(shape) > len(target):
        return False
    pairs = zip(shape, target[len(target) - len(shape) :], strict=True)
    return all(size == wanted or size == 1 for size, wanted in pairs)


def broadcast(first: Shape, second: Shape) -> Shape:
    long, short = (first, second) if len(first) >= len(second) else (second, first)
    result = list(long)
    for dim, size in enumerate(short, len(long) - len(short)):
        if size == result[dim] or size == 1:
            continue
        if result[dim] != 1:
            wanted = f"a shape that broadcasts with the batch shape {sizes(first)}"
            raise ValueError(expected((), wanted, sizes(second)))
        result[dim] = size
    return tuple(result)


def split_sizes(size: int, split: int | Sequence[int]) -> list[int]:
    if isinstance(split, (tuple, list)):
        if sum(split) != size or any(each < 0 for each in split):
            raise ValueError(expected((), f"sizes that add up to {size}", sizes(split)))
        return list(split)
    step: Any = split
    if step < 0 or (step == 0 and size != 0):
        raise ValueError(expected((), "a positive size to split by", str(step)))
    whole = (size - 1) // step if size != 0 else 0
    return [step for _ in range(whole)] + [size - whole * step]


def over_events(batched: Tensor, event_rank: int) -> Tensor:
    """Aligns a tensor of batch dimensions with a leaf. A 0-d one stays 0-d, for type promotion."""
    if event_rank == 0 or batched.ndim == 0:
        return batched
    return batched[(..., *[None] * event_rank)]
