"""The pytrees of a scan: their leaves by name, and the checks that hold on every iteration."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Tree:
    """A flattened pytree of tensors and None."""

    name: str
    leaves: list[Tensor | None]
    spec: pytree.TreeSpec

    @staticmethod
    def of(name: str, value: object) -> "Tree":
        tree = Tree(name, *pytree.tree_flatten(value))
        for at, leaf in enumerate(tree.leaves):
            if leaf is not None and not isinstance(leaf, Tensor):
                raise TypeError(
                    f"scan: {tree.names()[at]} must be a tensor or None, not {type(leaf).__name__}"
                )
        return tree

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if leaf is not None]

    def value(self) -> Any:  # noqa: ANN401
        return self.spec.unflatten(self.leaves)

    def around(self, tensors: Iterable[Tensor]) -> "Tree":
        """The same structure with other tensors."""
        given = iter(tensors)
        leaves = [None if leaf is None else next(given) for leaf in self.leaves]
        return Tree(self.name, leaves, self.spec)

    def names(self) -> list[str]:
        """Such as `carry['state'][0]`, for each leaf."""
        try:
            found, _ = pytree.tree_flatten_with_path(self.value())
        except ValueError:  # A class was registered without names for its children.
            return [f"leaf {at} of {self.name}" for at in range(len(self.leaves))]
        return [self.name + pytree.keystr(path) for path, _ in found]

    def matched(self, value: object) -> "Tree":
        """Flattens a later iteration's value, which must have this one's structure and shapes."""
        later = Tree.of(self.name, value)
        if later.spec != self.spec:
            later = self._reordered(later)
        for at, (old, new) in enumerate(zip(self.leaves, later.leaves, strict=True)):
            if _shape(old) != _shape(new):
                raise ValueError(
                    f"scan: {self.names()[at]} must keep its shape on every iteration, but it was "
                    f"{_describe(old)} and became {_describe(new)}"
                )
        return later

    def _reordered(self, later: "Tree") -> "Tree":
        """The order of a dict's keys is no part of its structure."""
        old, new = self.names(), later.names()
        changes = [f"{name} is gone" for name in old if name not in new]
        changes += [f"{name} is new" for name in new if name not in old]
        if not changes:
            try:
                leaves = self.spec.flatten_up_to(later.value())
                return Tree(self.name, leaves, self.spec)
            except ValueError as error:
                changes = [f"a container around {', '.join(old) or 'no leaf'} differs: {error}"]
        raise ValueError(
            f"scan: {self.name} must keep its structure on every iteration, but "
            f"{', '.join(changes)}"
        )


def _shape(leaf: Tensor | None) -> torch.Size | None:
    return None if leaf is None else leaf.shape


def _describe(leaf: Tensor | None) -> str:
    return "None" if leaf is None else f"a tensor of shape {list(leaf.shape)}"


def length_of(xs: Tree) -> int:
    sizes = {at: leaf.shape[:1] for at, leaf in enumerate(xs.leaves) if leaf is not None}
    if not sizes:
        raise ValueError("scan: xs must hold a tensor, whose first dimension gives the length")
    first = next(iter(sizes))
    for at, size in sizes.items():
        if not size:
            raise ValueError(f"scan: {xs.names()[at]} has no dimension to scan over")
        if size != sizes[first]:
            names = xs.names()
            raise ValueError(
                f"scan: every leaf of xs must have the same leading size, but {names[first]} has "
                f"{sizes[first][0]} and {names[at]} has {size[0]}"
            )
    return sizes[first][0]


def split_result(result: object) -> Sequence[object]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise TypeError(f"scan: fn must return a pair (carry, y), but it returned {got}")
    return result
