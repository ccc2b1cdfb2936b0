"""What a walk knows of Python's types: which are values, and where the others keep their state."""

import array
import collections
import contextvars
import dataclasses
import enum
import functools
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_kiln._extension import core
from torch_kiln._replay.code import is_fixed

VALUES = (
    *(int, float, complex, str, bytes, range, type(None), type(Ellipsis)),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum),
)
PLAIN_CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.defaultdict)
STATEFUL = (Iterator, random.Random, torch.Generator)
# What code with computed attribute names is assumed to read. Lists and dicts are more often logs.
SETTINGS = (*VALUES, tuple, Tensor, torch.nn.Module, types.FunctionType)
# Where a class's members keep their functions.
DESCRIPTORS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _items_of(mapping: Any) -> tuple[object, ...]:
    return tuple(mapping.items())


# These keep their state in C. Copies are tuples, so that no proxy is installed in them.
_OPENERS: dict[type | tuple[type, ...], Callable[[Any], object]] = {
    weakref.ProxyTypes: operator.attrgetter("__reduce_ex__.__self__"),
    weakref.ref: weakref.ref.__call__,
    types.MappingProxyType: _items_of,
    (KeysView, ValuesView, ItemsView): tuple,
    (array.array, bytearray): bytes,
    slice: operator.attrgetter("start", "stop", "step"),
    contextvars.ContextVar: operator.methodcaller("get", None),
    threading.local: vars,
}


@functools.lru_cache(maxsize=256)
def opener_of(kind: type) -> Callable[[Any], object] | None:
    return next((opener for kinds, opener in _OPENERS.items() if issubclass(kind, kinds)), None)


class Opaque:
    """Kiln's own bookkeeping, which is not part of a function's state."""


def is_users(module_name: object) -> bool:
    file = getattr(sys.modules.get(str(module_name)), "__file__", None)
    return module_name == "__main__" or (file is not None and not is_fixed(file))


def is_numpy(value: object, kind: str) -> bool:
    return "numpy" in sys.modules and isinstance(value, getattr(sys.modules["numpy"], kind))


def is_native_callable(value: object) -> bool:
    """Its attributes do not say what it does."""
    return callable(value) and isinstance(type(value).__call__, types.WrapperDescriptorType)


def is_structure(value: object) -> bool:
    return dataclasses.is_dataclass(value) or type(value) in pytree.SUPPORTED_NODES


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a wrapper subclass, which keeps its data in other tensors, as torchao's do."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and is_traceable_wrapper_subclass(tensor) and not core.is_plain(tensor)


def slots_of(kind: type) -> list[str]:
    written_in_python = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [
        name
        for base in written_in_python
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
