"""The container whose keys are free."""

from collections.abc import (
    ItemsView,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    Sequence,
    ValuesView,
)
from typing import Any, Self

from torch import Tensor

from torch_kiln._frames import inline_only
from torch_kiln.containers._container import TensorContainer
from torch_kiln.containers._errors import Path, expected, kind, raise_at
from torch_kiln.containers._shapes import check_prefix
from torch_kiln.containers._tree import Device, Key, Tree, as_path, by_path, in_order, is_key

inline_only()

_MISSING: Any = object()


class TensorDict(TensorContainer, MutableMapping[Any, Any]):  # type: ignore[misc]  # update returns self
    """A mapping from strings to tensors and containers whose shapes start with `shape`.

    A nested mapping becomes a `TensorDict`, and a tuple of strings is a path of keys. With a
    `device`, entries are moved there, now and when they are set.
    """

    __slots__ = ()

    def __init__(
        self, data: Mapping[Any, Any], shape: Sequence[int], device: Device | None = None
    ) -> None:
        if not isinstance(data, Mapping):
            raise TypeError(expected((), "a mapping", kind(data)))
        self._start(shape, device)
        self._load(data, ())

    def _load(self, entries: Mapping[Any, Any], path: Path) -> Self:
        found = by_path(entries, path)
        direct = [(keys[0], value) for keys, value in found if len(keys) == 1]
        self._data = {key: admit(self, value, (*path, key)) for key, value in direct}
        for keys, value in found:
            if len(keys) > 1:
                self._put(keys, value, path)
        return self

    def _store(self, key: str, value: Any, path: Path) -> None:
        data = {**self._data, key: admit(self, value, path)}
        self._data = data if key in self._data else in_order(data)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not is_key(index) and isinstance(value, Mapping) and not isinstance(value, Tree):
            value = TensorDict(value, self._like({}, self._shape)[index].shape)
        super().__setitem__(index, value)

    def __delitem__(self, key: Key) -> None:
        path = as_path(key)
        self._get(path)
        parent = self._get(path[:-1])
        if not isinstance(parent, TensorDict):
            raise TypeError(expected(path, "a TensorDict to delete from", kind(parent)))
        parent._data = {name: child for name, child in parent._data.items() if name != path[-1]}

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __contains__(self, key: object) -> bool:
        return is_key(key) and self.get(key) is not None

    def keys(self) -> KeysView[str]:
        return self._data.keys()

    def values(self) -> ValuesView[Any]:
        return self._data.values()

    def items(self) -> ItemsView[str, Any]:
        return self._data.items()

    def get(self, key: Key, default: Any = None) -> Any:
        found: Any = self
        for name in as_path(key):
            if not isinstance(found, Tree) or name not in found._data:
                return default
            found = found._data[name]
        return found

    def pop(self, key: Key, default: Any = _MISSING) -> Any:
        if default is not _MISSING and key not in self:
            return default
        value = self._get(as_path(key))
        del self[key]
        return value

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts in place of this and every nested `TensorDict`."""
        return {
            key: child.to_dict() if isinstance(child, TensorDict) else copy_of(child)
            for key, child in self._data.items()
        }

    def select(self, *keys: Key) -> "TensorDict":
        """Only these entries, all of which must exist."""
        paths = [as_path(key) for key in keys]
        for path in paths:
            self._get(path)
        return _filtered(self, paths, keep=True)

    def exclude(self, *keys: Key) -> "TensorDict":
        """All but these entries, which need not exist."""
        return _filtered(self, [as_path(key) for key in keys if as_path(key) in self], keep=False)

    def flatten_keys(self, separator: str = ".") -> "TensorDict":
        """Joins the keys of nested `TensorDict`s. Other containers, and empty ones, stay whole."""
        paths: dict[str, Path] = {}
        for path in self._paths():
            name = separator.join(path)
            if name in paths:
                found = f"{name!r}, as for {paths[name]}"
                raise ValueError(expected(path, "a flat key of its own", found))
            paths[name] = path
        data = {name: copy_of(self._get(path)) for name, path in paths.items()}
        return self._like(in_order(data), self._shape)

    def _paths(self) -> list[Path]:
        paths: list[Path] = []
        for key, child in self._data.items():
            is_branch = isinstance(child, TensorDict) and len(child) > 0
            paths += [(key, *rest) for rest in child._paths()] if is_branch else [(key,)]
        return paths

    def unflatten_keys(self, separator: str = ".") -> "TensorDict":
        """Splits this level's keys. The new `TensorDict`s get this one's batch shape."""
        result = self._like({}, self._shape)
        for path, child in by_path(
            {tuple(key.split(separator)): child for key, child in self._data.items()}, ()
        ):
            if path in result:
                raise ValueError(expected(path, "one entry", "a flat and a nested one"))
            result._put(path, child)
        return result


def admit(parent: Tree, value: Any, path: Path) -> Tensor | Tree:
    """`value` as an entry of `parent`, which it does not change."""
    device = parent._device_for_entries()
    if isinstance(value, Tensor):
        check_prefix(value.shape, parent._shape, path)
        try:
            return value if device is None else value.to(device)
        except Exception as error:
            raise_at(path, error)
    if isinstance(value, Tree):
        check_prefix(value._shape, parent._shape, path)
        if device is None:
            return copy_of(value)
        return value._moved(device, lambda leaf: leaf.to(device), path)
    if isinstance(value, Mapping):
        return object.__new__(TensorDict)._fill({}, {}, parent._shape, device)._load(value, path)
    raise TypeError(expected(path, "a Tensor, a container or a mapping", kind(value)))


def copy_of(child: Tensor | Tree) -> Tensor | Tree:
    return child.__copy__() if isinstance(child, Tree) else child


def as_dict(tree: Tree, data: dict[str, Any]) -> TensorDict:
    return object.__new__(TensorDict)._fill(data, {}, tree._shape, tree._device)


def _filtered(tree: Tree, paths: list[Path], keep: bool) -> TensorDict:
    data: dict[str, Any] = {}
    for key, child in tree._data.items():
        below = [path[1:] for path in paths if path[0] == key]
        if below and () not in below:
            data[key] = _filtered(child, below, keep)
        elif (len(below) > 0) == keep:
            data[key] = copy_of(child)
    return as_dict(tree, data)
