"""Finds all that a call can depend on: its arguments, and the state that its code has named."""

import collections
import dataclasses
import enum
import functools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from torch_kiln._extension import core
from torch_kiln._replay import optimizers
from torch_kiln._replay.actions import RefusalError
from torch_kiln._replay.code import Names, is_fixed
from torch_kiln._replay.facts import MISSING, Access, Fact, Test, read

MAX_FACTS = 200_000
MAX_COMPARED_BYTES = 1 << 20

VALUES = (
    *(int, float, complex, str, bytes, range, type(None), type(Ellipsis)),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum),
)
_PLAIN_CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.defaultdict)
_STATEFUL = (Iterator, random.Random, torch.Generator)
_GRADIENT_NAMES = {"grad", "backward"}
_BOOKKEEPING = {"__builtins__", "__dict__", "__weakref__", "__slotnames__", "__wrapped__"}
_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


class Opaque:
    """Kiln's own bookkeeping, which is no part of a function's state."""


class Role(enum.Enum):
    STATE = enum.auto()
    ARGUMENT = enum.auto()
    HYPERPARAMETER = enum.auto()
    OPTIMIZER_STATE = enum.auto()


def _is_users(module_name: object) -> bool:
    file = getattr(sys.modules.get(str(module_name)), "__file__", None)
    return module_name == "__main__" or (file is not None and not is_fixed(file))


def _is_numpy(value: object, kind: str) -> bool:
    return "numpy" in sys.modules and isinstance(value, getattr(sys.modules["numpy"], kind))


def _is_structure(value: object) -> bool:
    return dataclasses.is_dataclass(value) or type(value) in pytree.SUPPORTED_NODES


class Walk:
    def __init__(self, roots: list[Any], names: Names) -> None:
        self.facts: list[Fact] = []
        self.index_of: dict[int, int] = {}  # by the identity of an object that can change
        self.tensors: list[int] = []
        self.numbers: dict[int, Role] = {}
        self.counters: list[int] = []  # an optimizer's tensors on the host
        # Of tensors and arrays of the host. None for one that is too large to compare.
        self.contents: dict[int, bytes | None] = {}
        self._names = names
        self._classes: set[type] = set()

        function, args, kwargs = roots
        ambient = core.ambient_state()
        self.facts.append(
            Fact(-1, Access.ROOT, 0, function, "grad mode or autocast", Test.AMBIENT, ambient)
        )
        self._visit(Fact(-1, Access.ROOT, 1, args, "args"), Role.ARGUMENT)
        self._visit(Fact(-1, Access.ROOT, 2, kwargs, "kwargs"), Role.ARGUMENT)
        self._visit(Fact(-1, Access.ROOT, 0, function, getattr(function, "__name__", "self")))
        for namespace, used in names.globals.values():
            self._visit_names(self._give(namespace, ""), used)
        if "_call_impl" in names.attributes:
            self._visit_names(self._give(vars(modules), ""), set(_GLOBAL_HOOKS))

    def _add(self, fact: Fact) -> int:
        if len(self.facts) == MAX_FACTS:
            raise RefusalError(f"it can reach more than {MAX_FACTS:,} objects, such as {fact.name}")
        self.facts.append(fact)
        return len(self.facts) - 1

    def _give(self, value: object, name: str) -> int:
        return self._add(Fact(0, Access.GIVEN, value, value, name))

    def _follow(
        self, parent: int, access: Access, key: object, name: str, role: Role = Role.STATE
    ) -> None:
        value = read(access, self.facts[parent].value, key)
        if value is not MISSING:
            self._visit(Fact(parent, access, key, value, name), role)

    def _visit(self, fact: Fact, role: Role = Role.STATE) -> None:
        value = fact.value
        index = self._add(fact)
        if isinstance(value, VALUES) or _is_numpy(value, "generic"):
            fact.test, fact.expected = Test.EQUAL, value
            if (type(value) is int or isinstance(value, float)) and fact.has_place:
                self.numbers[index] = role
        elif id(value) in self.index_of:
            fact.test, fact.expected = Test.SAME, self.index_of[id(value)]
        else:
            if not isinstance(value, tuple):
                self.index_of[id(value)] = index
            self._visit_object(index, fact, role)

    def _visit_object(self, index: int, fact: Fact, role: Role) -> None:
        value = fact.value
        fact.test, fact.expected = Test.TYPE, type(value)
        if isinstance(value, Opaque):
            return
        if isinstance(value, Tensor):
            self._visit_tensor(index, fact, role)
        elif isinstance(value, dict | list | tuple | collections.deque):
            self._visit_container(index, fact, role)
        elif isinstance(value, types.FunctionType):
            self._visit_function(index, fact)
        elif isinstance(value, types.MethodType | functools.partial):
            for key in ("__self__", "__func__", "func", "args", "keywords"):
                self._follow(
                    index, Access.ATTRIBUTE, key, "self" if key == "__self__" else fact.name
                )
        elif isinstance(value, _STATEFUL) or type(value).__module__.startswith("numpy.random"):
            raise RefusalError(f"it uses {fact.name}, which gives something else each time")
        elif isinstance(value, set | frozenset):
            self._visit_set(fact)
        elif _is_numpy(value, "ndarray"):
            self._visit_array(index, fact)
        elif isinstance(value, type | types.ModuleType):
            self._visit_scope(fact)
        elif not self._visit_instance(index, fact, role):
            fact.test, fact.expected = Test.IS, value

    def _visit_tensor(self, index: int, fact: Fact, role: Role) -> None:
        tensor = fact.value
        if not core.is_plain(tensor) or core.is_placeholder(tensor):
            raise RefusalError(f"{fact.name} is no dense tensor of the device or the CPU")
        fact.test, fact.expected = Test.TENSOR, (type(tensor), core.layout_of(tensor))
        self.tensors.append(index)
        if tensor.is_cpu:
            self.contents[index] = core.host_bytes(tensor, MAX_COMPARED_BYTES)
            is_number = tensor.dim() == 0 and tensor.dtype in (torch.float32, torch.float64)
            if role is Role.OPTIMIZER_STATE and is_number:
                self.counters.append(index)
        if role is Role.OPTIMIZER_STATE or fact.access is Access.GRADIENT:
            return
        if tensor.is_leaf and (tensor.requires_grad or self._names.attributes & _GRADIENT_NAMES):
            self._follow(index, Access.GRADIENT, None, f"{fact.name}.grad")
        if tensor.requires_grad:
            for access in (Access.HOOKS, Access.ACCUMULATION_HOOKS):
                self._follow(index, access, None, f"the hooks of {fact.name}")
        if self._names.attributes.intersection(vars(tensor)):
            self._visit_instance(index, fact, Role.STATE)

    def _visit_container(self, index: int, fact: Fact, role: Role) -> None:
        container = fact.value
        is_dict = isinstance(container, dict)
        entries = list(dict.items(container) if is_dict else enumerate(container))
        fact.test, fact.expected = Test.SIZED, (type(container), len(entries))
        for position, (key, value) in enumerate(entries):
            name = f"{fact.name}[{key if isinstance(key, int | str) else position!r}]"
            if fact.name.endswith(("._modules", "._parameters", "._buffers")):
                name = f"{fact.name.rpartition('.')[0]}.{key}"
            if is_dict:
                key_fact = len(self.facts)
                self._visit(Fact(index, Access.NEXT_KEY, position, key, name))
                self._visit(
                    Fact(index, Access.NEXT_VALUE, key, value, name, key_fact=key_fact), role
                )
            else:
                self._visit(Fact(index, Access.INDEX, key, value, name), role)
        if type(container) not in _PLAIN_CONTAINERS:
            self._visit_instance(index, fact, role)

    def _visit_set(self, fact: Fact) -> None:
        if all(isinstance(each, VALUES) for each in fact.value):
            fact.test, fact.expected = Test.EQUAL, fact.value.copy()
        else:
            fact.test, fact.expected = Test.SIZED, (type(fact.value), len(fact.value))

    def _visit_array(self, index: int, fact: Fact) -> None:
        array = fact.value
        self.contents[index] = array.tobytes() if array.nbytes <= MAX_COMPARED_BYTES else None
        for key in ("shape", "dtype"):
            value = getattr(array, key)
            self._add(Fact(index, Access.ATTRIBUTE, key, value, fact.name, Test.EQUAL, value))

    def _visit_function(self, index: int, fact: Fact) -> None:
        function = fact.value
        code = function.__code__
        fact.test, fact.expected = Test.CODE, code
        used = self._names.cells.get(id(code))
        if used is None:
            return
        for position, name in enumerate(code.co_freevars):
            if name in used:
                self._follow(index, Access.CELL, position, name)
        for key in ("__defaults__", "__kwdefaults__"):
            if getattr(function, key) and not is_fixed(code.co_filename):
                self._follow(index, Access.ATTRIBUTE, key, f"{fact.name}.{key}")

    def _visit_scope(self, fact: Fact) -> None:
        scope = fact.value
        fact.test, fact.expected = Test.IS, scope
        if isinstance(scope, type):
            self._visit_class(scope)
        elif _is_users(vars(scope).get("__name__")):
            self._visit_names(self._give(vars(scope), fact.name), self._names.attributes)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and _is_users(base.__module__):
                self._classes.add(base)
                namespace = core.class_namespace(base)
                self._visit_names(self._give(namespace, base.__name__), self._names.attributes)

    def _visit_instance(self, index: int, fact: Fact, role: Role) -> bool:
        """False if it shows none of its state."""
        value = fact.value
        kind = type(value)
        if not _is_structure(value):
            role = Role.STATE
        used = self._names.attributes
        slots = _slots_of(kind)
        for name in slots:
            if name in used or role is Role.ARGUMENT:
                self._follow(index, Access.ATTRIBUTE, name, f"{fact.name}.{name}", role)
        if kind.__dictoffset__ != 0:
            namespace = object.__getattribute__(value, "__dict__")
            size = (type(namespace), len(namespace))
            holder = self._add(
                Fact(index, Access.NAMESPACE, None, namespace, fact.name, Test.SIZED, size)
            )
            if isinstance(value, Optimizer):
                used = self._visit_optimizer(holder, value)
            self._visit_names(holder, set(namespace) if role is Role.ARGUMENT else used, role)
        self._visit_class(kind)
        return bool(slots) or kind.__dictoffset__ != 0

    def _visit_optimizer(self, holder: int, optimizer: Optimizer) -> set[str]:
        """Returns the names that are left."""
        name = self.facts[holder].name
        self._follow(
            holder, Access.ITEM, "param_groups", f"{name}.param_groups", Role.HYPERPARAMETER
        )
        if optimizers.is_followed(optimizer):
            self._follow(holder, Access.ITEM, "state", f"{name}.state", Role.OPTIMIZER_STATE)
            self._visit(
                Fact(
                    0,
                    Access.GIVEN,
                    optimizers.GLOBAL_HOOKS,
                    optimizers.GLOBAL_HOOKS,
                    "the optimizers' hooks",
                )
            )
        return self._names.attributes - {"param_groups", "state"}

    def _visit_names(self, holder: int, used: set[str], role: Role = Role.STATE) -> None:
        fact = self.facts[holder]
        for name in sorted(used.intersection(fact.value) - _BOOKKEEPING):
            self._follow(
                holder, Access.ITEM, name, f"{fact.name}.{name}" if fact.name else name, role
            )


def _slots_of(kind: type) -> list[str]:
    written_in_python = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [
        name
        for base in written_in_python
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
