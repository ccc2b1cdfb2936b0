"""Tells whether two layers compute the same function of their own tensors."""

import dataclasses
import functools
import types
from collections.abc import Hashable

import torch
from torch import Tensor

from torch_kiln._scan.body import is_ordinary

_PLAIN = frozenset({type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size})
_CONTAINERS = (dict, list, tuple, set, frozenset)


class Configuration:
    """Everything reachable from some objects, except the values in their tensors.

    An object of an unknown kind is compared by identity, so a key is valid only while it is alive.
    """

    def __init__(self, device: torch.device, *objects: object) -> None:
        self._device = device
        self._positions: dict[int, int] = {}
        self._alive: list[object] = []
        self.tensors: list[Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self.key = self._describe(objects)

    def _describe(self, value: object) -> Hashable:
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind is float or kind is complex:
            return repr(value)
        if isinstance(value, _CONTAINERS) and not value:
            return "empty", id(kind)
        # The same object in two places, such as a tied weight, is not the same as two equal ones.
        if id(value) in self._positions:
            return self._positions[id(value)]
        self._positions[id(value)] = len(self._alive)
        self._alive.append(value)

        if isinstance(value, Tensor) and is_ordinary(value) and value.device == self._device:
            self.tensors.append(value)
            flags = value.requires_grad, value.is_conj(), value.is_neg()
            return value.shape, value.stride(), value.dtype, flags
        if isinstance(value, torch.nn.Module):
            self.modules.append(value)
        parts = _parts(value)
        return (kind, id(value)) if parts is None else (kind, *map(self._describe, parts))


def _parts(value: object) -> tuple[object, ...] | None:
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return *vars(value), *vars(value).values()
    if isinstance(value, dict):
        return *value, *value.values(), getattr(value, "__dict__", None)
    if isinstance(value, _CONTAINERS):
        return *value, getattr(value, "__dict__", None)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType):
        # Each layer may have made a lambda of its own, from the same code.
        code = id(value.__code__), id(value.__globals__)
        return *code, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
    if isinstance(value, types.CellType) and value != types.CellType():
        return (value.cell_contents,)
    if (
        dataclasses.is_dataclass(value)
        and hasattr(value, "__dict__")
        and not isinstance(value, type)
    ):
        return *vars(value), *vars(value).values()
    return None
