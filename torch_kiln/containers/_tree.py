"""What every container is made of, and the one traversal that its operations share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor

from torch_kiln._frames import inline_only
from torch_kiln.containers._errors import Path, at, expected, kind, raise_at, sizes
from torch_kiln.containers._shapes import Shape, check_prefix

inline_only()

Key = str | tuple[str, ...]
Device = torch.device | str | int

_FORMAT = 1


def is_key(key: object) -> TypeGuard[Key]:
    if isinstance(key, tuple):
        return len(key) > 0 and all(isinstance(part, str) for part in key)
    return isinstance(key, str)


def as_path(key: object, parent: Path = ()) -> Path:
    if not is_key(key):
        raise TypeError(expected(parent, "a string or a tuple of strings as a key", repr(key)))
    return (key,) if isinstance(key, str) else key


def in_order(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: entries[key] for key in sorted(entries)}


class Tree:
    """A container owns the containers nested in it, and shares only tensors.

    Its dicts are replaced and never changed, so copies may share them and an update is cheap to
    undo. Keys are sorted, so the order in which they were given cannot reach a compiler.
    """

    __slots__ = ("__weakref__", "_data", "_device", "_shape", "_static")

    _data: dict[str, Any]  # tensors and trees
    _static: dict[str, Any]  # all else, which operations pass on
    _shape: Shape
    _device: torch.device | None  # the one that was asked for, if any

    def _fill(
        self,
        data: dict[str, Any],
        static: dict[str, Any],
        shape: Shape,
        device: torch.device | None,
    ) -> Self:
        self._data = data
        self._static = static
        self._shape = shape
        self._device = device
        return self

    def _start(self, shape: Sequence[int], device: Device | None) -> None:
        """Makes this an empty container, from a user's arguments."""
        if not isinstance(shape, (tuple, list)) or not all(
            isinstance(size, (int, torch.SymInt)) and size >= 0 for size in shape
        ):
            raise ValueError(expected((), "a tuple of sizes as the batch shape", repr(shape)))
        self._fill({}, {}, tuple(shape), None if device is None else torch.device(device))

    def _like(self, data: dict[str, Any], shape: Shape) -> Self:
        return object.__new__(type(self))._fill(data, self._static, shape, self._device)

    @property
    def shape(self) -> torch.Size:
        """The batch shape, with which every leaf's shape starts."""
        return torch.Size(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def device(self) -> torch.device | None:
        """The leaves' device, or None if they are on several."""
        devices = [leaf.device for leaf in self._leaves()]
        if not devices:
            return self._device
        return devices[0] if all(device == devices[0] for device in devices) else None

    def _trees(self) -> Iterator["Tree"]:
        yield self
        for child in self._data.values():
            if isinstance(child, Tree):
                yield from child._trees()

    def _leaves(self) -> list[Tensor]:
        children = [child for tree in self._trees() for child in tree._data.values()]
        return [child for child in children if isinstance(child, Tensor)]

    def _map(
        self,
        function: Callable[..., Any],
        shape: Shape,
        others: Sequence["Tree"] = (),
        path: Path = (),
    ) -> Self:
        """Calls `function` on each leaf and its peers. `shape` is the results' batch shape."""
        columns = [self._data.values()]
        if others:
            self._check_peers(others, path)
            columns += [other._data.values() for other in others]
        data = {}
        for key, children in zip(self._data, zip(*columns, strict=True), strict=True):
            child = children[0]
            if isinstance(child, Tree):
                extra = self._extra_batch_shape(others, children, (*path, key))
                data[key] = child._map(function, shape + extra, children[1:], (*path, key))
                continue
            try:
                data[key] = function(*children)
            except Exception as error:
                raise_at((*path, key), error)
        return self._like(data, shape)

    def _check_peers(self, others: Sequence["Tree"], path: Path) -> None:
        keys = list(self._data)
        for other in others:
            if type(other) is not type(self):
                raise TypeError(expected(path, f"a {kind(self)}", kind(other)))
            if list(other._data) != keys:
                key = min(set(keys) ^ set(other._data))
                wanted = f"the keys {keys}"
                raise ValueError(expected((*path, key), wanted, str(list(other._data))))
            if other._static != self._static:
                for key in sorted({**self._static, **other._static}):
                    ours, theirs = self._static.get(key), other._static.get(key)
                    if ours is not theirs and ours != theirs:
                        raise ValueError(expected((*path, key), repr(ours), repr(theirs)))

    def _extra_batch_shape(
        self, others: Sequence["Tree"], children: Sequence[Any], path: Path
    ) -> Shape:
        """What a nested container's batch shape has beyond its parent's."""
        extra: Shape = children[0]._shape[len(self._shape) :]
        for other, peer in zip(others, children[1:], strict=True):
            if not isinstance(peer, Tree):
                raise TypeError(expected(path, f"a {kind(children[0])}", kind(peer)))
            if peer._shape[len(other._shape) :] != extra:
                wanted = f"the batch shape {sizes(other._shape + extra)}"
                raise ValueError(expected(path, wanted, sizes(peer._shape)))
        return extra

    def _check_shapes(self, path: Path = ()) -> Self:
        for key, child in self._data.items():
            check_prefix(child.shape, self._shape, (*path, key))
            if isinstance(child, Tree):
                child._check_shapes((*path, key))
        return self

    def _moved(self, device: torch.device, move: Callable[[Tensor], Tensor], path: Path) -> Self:
        moved = self._map(move, self._shape, path=path)
        for tree in moved._trees():
            tree._device = device
        return moved

    def _device_for_entries(self) -> torch.device | None:
        """If a device was asked for, entries join the leaves, wherever `apply` has put those."""
        if self._device is not None:
            for child in self._data.values():
                if isinstance(child, Tensor):
                    return child.device
        return self._device

    def _get(self, keys: Path) -> Any:
        found: Any = self
        for depth, key in enumerate(keys):
            if not isinstance(found, Tree):
                raise KeyError(expected(keys, f"a container at {keys[:depth]}", kind(found)))
            if key not in found._data:
                raise KeyError(expected(keys, f"one of {list(found._data)}", repr(key)))
            found = found._data[key]
        return found

    def _put(self, keys: Path, value: Any, path: Path = ()) -> None:
        key = keys[0]
        if len(keys) == 1:
            self._store(key, value, (*path, key))
        elif key not in self._data:
            self._store(key, {keys[1:]: value}, (*path, key))
        elif isinstance(self._data[key], Tree):
            self._data[key]._put(keys[1:], value, (*path, key))
        else:
            wanted = f"a container at {(*path, key)}"
            raise TypeError(expected((*path, *keys), wanted, kind(self._data[key])))

    def _store(self, key: str, value: Any, path: Path) -> None:
        """Checks `value` and sets one entry, or raises and changes nothing."""
        raise TypeError(f"{at(path)}the entries of a {kind(self)} cannot be replaced")

    def _merge(self, entries: Mapping[Any, Any], path: Path) -> None:
        for keys, value in by_path(entries, path):
            parent, depth = self, 0
            while depth < len(keys) and isinstance(parent._data.get(keys[depth]), Tree):
                parent, depth = parent._data[keys[depth]], depth + 1
            if depth == len(keys) and isinstance(value, Mapping):
                parent._merge(value, (*path, *keys))
            else:
                self._put(keys, value, path)

    def __copy__(self) -> Self:
        return self._map(lambda leaf: leaf, self._shape)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "data": self._data,
            "static": self._static,
            "shape": self._shape,
            "device": self._device,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _FORMAT:
            wanted = f"a container stored in format {_FORMAT}"
            raise ValueError(expected((), wanted, f"format {state['format']}: upgrade torch_kiln"))
        self._fill(state["data"], state["static"], state["shape"], state["device"])

    def __repr__(self) -> str:
        entries = [f"{key}={_summary(child)}" for key, child in self._data.items()]
        entries += [f"{key}={value!r}" for key, value in self._static.items()]
        return f"{kind(self)}({', '.join([*entries, f'shape={self._shape}'])})"


def by_path(entries: Mapping[Any, Any], parent: Path) -> list[tuple[Path, Any]]:
    found = {as_path(key, parent): value for key, value in entries.items()}
    return [(keys, found[keys]) for keys in sorted(found)]


def check_tensors(peers: Sequence[Any], path: Path = ()) -> None:
    for peer in peers:
        if not isinstance(peer, Tensor):
            raise TypeError(expected(path, "a Tensor", kind(peer)))


def _summary(child: object) -> str:
    if not isinstance(child, Tensor):
        return repr(child)
    return f"{str(child.dtype).removeprefix('torch.')}{list(child.shape)} on {child.device}"
