"""Finds all that a call can depend on: its arguments, and the state that its code has named."""

import builtins
import collections
import contextlib
import contextvars
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torch_kiln._extension import core
from torch_kiln._replay import kinds, optimizers
from torch_kiln._replay.actions import RefusalError
from torch_kiln._replay.code import Names, is_fixed, is_own
from torch_kiln._replay.facts import MISSING, Access, Fact, Test, read
from torch_kiln._replay.kinds import VALUES, Opaque
from torch_kiln._torch_versions import const_data_ptr

MAX_FACTS = 200_000
MAX_COMPARED_BYTES = 1 << 20

_GRADIENT_NAMES = {"grad", "backward"}
_BOOKKEEPING = {"__builtins__", "__dict__", "__weakref__", "__slotnames__", "__wrapped__"}
_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype.str")


def _modes(_: object) -> tuple[object, ...]:
    return *_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()


class Role(enum.Enum):
    STATE = enum.auto()
    ARGUMENT = enum.auto()
    HYPERPARAMETER = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    # Part of a wrapper subclass. The watcher misses its operators, so its numbers are specialized
    # on.
    WRAPPED = enum.auto()


class Walk:
    def __init__(self, roots: list[Any], names: Names) -> None:
        self.facts: list[Fact] = []
        self.index_of: dict[int, int] = {}  # by the identity of an object that can change
        self.tensors: list[int] = []
        self.wrappers: list[int] = []  # tensors that are made of others, and have no memory
        self.numbers: dict[int, Role] = {}
        self.counters: list[int] = []  # an optimizer's tensors on the host
        self.rates: set[int] = set()  # and those among its hyperparameters
        # Of tensors and arrays of the host. None for one that is too large to compare.
        self.contents: dict[int, bytes | None] = {}
        self.class_namespaces: set[int] = set()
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
            self._visit_globals(namespace, used)
        for name in sorted(names.imports & sys.modules.keys()):
            if kinds.is_users(name):
                self._visit(Fact(0, Access.GIVEN, sys.modules[name], sys.modules[name], name))
        if _modes(None):
            self._open(0, _modes, "the active modes")
        if "_call_impl" in names.attributes:
            self._visit_names(self._give(vars(modules), ""), set(_GLOBAL_HOOKS))

    def line_of(self, fact: Fact) -> str:
        return self._names.line_of(fact.name)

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

    def _open(self, parent: int, opener: Callable[[Any], object], name: str) -> None:
        with contextlib.suppress(ReferenceError):
            self._visit(Fact(parent, Access.CALL, opener, opener(self.facts[parent].value), name))

    def _visit_globals(self, namespace: dict[str, Any], used: set[str]) -> None:
        self._visit_names(self._give(namespace, ""), used)
        for name in sorted(used.intersection(vars(builtins)).difference(namespace)):
            self._open(self._give(name, name), namespace.__contains__, name)

    def _visit(self, fact: Fact, role: Role = Role.STATE) -> None:
        value = fact.value
        index = self._add(fact)
        # A weak proxy passes `isinstance` for its referent, so this comes first.
        if opener := kinds.opener_of(type(value)):  # type: ignore[arg-type]
            self._visit_closed(index, fact, opener)
        elif isinstance(value, VALUES) or kinds.is_numpy(value, "generic"):
            fact.test, fact.expected = Test.EQUAL, value
            is_number = type(value) is int or isinstance(value, float)
            if is_number and fact.has_place and role is not Role.WRAPPED:
                self.numbers[index] = role
        elif id(value) in self.index_of:
            fact.test, fact.expected = Test.SAME, self.index_of[id(value)]
        else:
            if not isinstance(value, tuple):
                self.index_of[id(value)] = index
            self._visit_object(index, fact, role)

    def _visit_closed(self, index: int, fact: Fact, opener: Callable[[Any], object]) -> None:
        value = fact.value
        if id(value) in self.index_of:
            fact.test, fact.expected = Test.SAME, self.index_of[id(value)]
            return
        self.index_of[id(value)] = index
        # A variable's default does not show.
        is_variable = type(value) is contextvars.ContextVar
        fact.test, fact.expected = (Test.IS, value) if is_variable else (Test.TYPE, type(value))
        self._open(index, opener, fact.name)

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
        elif type(value) in kinds.DESCRIPTORS:
            for key in kinds.DESCRIPTORS[type(value)]:
                self._follow(index, Access.ATTRIBUTE, key, fact.name)
        elif isinstance(value, types.BuiltinMethodType):
            fact.test, fact.expected = Test.IS, value
            is_free = isinstance(value.__self__, types.ModuleType | type | None)
            if not is_free and value.__name__ != "append":
                self._follow(index, Access.ATTRIBUTE, "__self__", fact.name)
        elif isinstance(value, kinds.STATEFUL) or type(value).__module__.startswith("numpy.random"):
            cause = f"it uses {fact.name}, which gives something else each time"
            raise RefusalError(cause, self.line_of(fact))
        elif isinstance(value, set | frozenset):
            self._visit_set(index, fact)
        elif kinds.is_numpy(value, "ndarray"):
            self._visit_array(index, fact)
        elif isinstance(value, type | types.ModuleType):
            self._visit_scope(fact)
        elif not self._visit_instance(index, fact, role) or kinds.is_native_callable(value):
            fact.test, fact.expected = Test.IS, value

    def _visit_tensor(self, index: int, fact: Fact, role: Role) -> None:
        tensor = fact.value
        if kinds.is_wrapper(tensor):
            self._visit_wrapper(index, fact)
            return
        if not core.is_plain(tensor) or core.is_placeholder(tensor):
            raise RefusalError(f"{fact.name} is not a dense tensor of the device or the CPU")
        fact.test, fact.expected = Test.TENSOR, (type(tensor), core.layout_of(tensor))
        self.tensors.append(index)
        if tensor.is_cpu:
            self._refuse_if_shared(fact, const_data_ptr(tensor))
            self.contents[index] = core.host_bytes(tensor, MAX_COMPARED_BYTES)
            is_number = tensor.dim() == 0 and tensor.dtype in (torch.float32, torch.float64)
            if role is Role.OPTIMIZER_STATE and is_number:
                self.counters.append(index)
            elif role is Role.HYPERPARAMETER and tensor.numel() == 1 and not tensor.requires_grad:
                self.rates.add(index)
        if role is Role.OPTIMIZER_STATE or fact.access is Access.GRADIENT:
            return
        if tensor.is_leaf and (tensor.requires_grad or self._names.attributes & _GRADIENT_NAMES):
            self._follow(index, Access.GRADIENT, None, f"{fact.name}.grad")
        if tensor.requires_grad:
            for access in (Access.HOOKS, Access.ACCUMULATION_HOOKS):
                self._follow(index, access, None, f"the hooks of {fact.name}")
        if self._names.reflects or self._names.attributes.intersection(vars(tensor)):
            self._visit_instance(index, fact, Role.STATE)
        elif type(tensor) not in (Tensor, torch.nn.Parameter):
            self._visit_class(type(tensor))

    def _visit_wrapper(self, index: int, fact: Fact) -> None:
        """Its operators are Python, which the device sees as operators on the tensors inside."""
        wrapper = fact.value
        if wrapper.requires_grad:
            raise RefusalError(f"{fact.name} wraps other tensors, and requires a gradient")
        fact.test, fact.expected = Test.TENSOR, (type(wrapper), core.layout_of(wrapper))
        self.wrappers.append(index)
        self._visit_instance(index, fact, Role.WRAPPED)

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
        if isinstance(container, collections.OrderedDict) and len(entries) > 1:
            # Its order is not the one in which the core finds the entries.
            self._open(index, tuple, f"the order of {fact.name}")
        if type(container) not in kinds.PLAIN_CONTAINERS:
            self._visit_instance(index, fact, role)

    def _visit_set(self, index: int, fact: Fact) -> None:
        if all(isinstance(each, VALUES) for each in fact.value):
            fact.test, fact.expected = Test.EQUAL, fact.value.copy()
        else:
            fact.test, fact.expected = Test.SIZED, (type(fact.value), len(fact.value))
            self._open(index, tuple, fact.name)

    def _refuse_if_shared(self, fact: Fact, address: int) -> None:
        """A replay could not put the host's reads and writes between the device's."""
        if core.is_shared_with_device(address):
            cause = f"it uses {fact.name}, which shares its memory with a kiln tensor"
            raise RefusalError(cause, self.line_of(fact))

    def _visit_array(self, index: int, fact: Fact) -> None:
        self._refuse_if_shared(fact, fact.value.ctypes.data)
        if fact.value.nbytes > MAX_COMPARED_BYTES:
            # Nothing shows whether the call reads it.
            raise RefusalError(f"it uses {fact.name}, which is a large array", self.line_of(fact))
        self.contents[index] = fact.value.tobytes()
        layout = _SHAPE_AND_DTYPE(fact.value)
        self._add(Fact(index, Access.CALL, _SHAPE_AND_DTYPE, layout, fact.name, Test.EQUAL, layout))

    def _visit_function(self, index: int, fact: Fact) -> None:
        function = fact.value
        code = function.__code__
        fact.test, fact.expected = Test.CODE, code
        if is_own(code):
            self._follow(index, Access.ATTRIBUTE, "__wrapped__", fact.name)
        elif not is_fixed(code.co_filename):
            for key in sorted(self._names.attributes.intersection(vars(function)) - _BOOKKEEPING):
                self._follow(index, Access.ATTRIBUTE, key, f"{fact.name}.{key}")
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
        elif kinds.is_users(name := vars(scope).get("__name__")) or name not in sys.modules:
            self._visit_names(self._give(vars(scope), fact.name), self._attributes_in(vars(scope)))

    def _attributes_in(self, namespace: dict[str, Any]) -> set[str]:
        """Those that the code may have read."""
        used = self._names.attributes.intersection(namespace)
        if self._names.reflects:
            settings = (
                name for name, each in namespace.items() if issubclass(type(each), kinds.SETTINGS)
            )
            used.update(name for name in settings if not name.startswith("__"))
        return used

    def _has_run(self, member: object) -> bool:
        keys = kinds.DESCRIPTORS.get(type(member), ())
        return any(
            type(each) is types.FunctionType and id(each.__code__) in self._names.cells
            for each in (member, *(getattr(member, key) for key in keys))
        )

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and kinds.is_users(base.__module__):
                self._classes.add(base)
                namespace = core.class_namespace(base)
                # A new name might hide one of a base.
                size = (dict, len(namespace))
                holder = self._add(
                    Fact(0, Access.GIVEN, namespace, namespace, base.__name__, Test.SIZED, size)
                )
                self.class_namespaces.add(holder)
                # Special methods are called implicitly, so the code's names omit them.
                called = {name for name, each in namespace.items() if self._has_run(each)}
                self._visit_names(holder, called | self._names.attributes.intersection(namespace))

    def _visit_instance(self, index: int, fact: Fact, role: Role) -> bool:
        """False if it shows none of its state."""
        value = fact.value
        kind = type(value)
        if not (role is Role.WRAPPED or kinds.is_structure(value)):
            role = Role.STATE
        is_all_used = role is Role.ARGUMENT or (role is Role.WRAPPED and isinstance(value, Tensor))
        slots = kinds.slots_of(kind)
        for name in slots:
            if name in self._names.attributes or self._names.reflects or is_all_used:
                self._follow(index, Access.ATTRIBUTE, name, f"{fact.name}.{name}", role)
        if kind.__dictoffset__ != 0:
            namespace = object.__getattribute__(value, "__dict__")
            size = (type(namespace), len(namespace))
            holder = self._add(
                Fact(index, Access.NAMESPACE, None, namespace, fact.name, Test.SIZED, size)
            )
            if isinstance(value, Optimizer):
                used = self._visit_optimizer(holder, value)
            else:
                used = set(namespace) if is_all_used else self._attributes_in(namespace)
            self._visit_names(holder, used, role)
        self._visit_class(kind)
        return bool(slots) or kind.__dictoffset__ != 0

    def _visit_optimizer(self, holder: int, optimizer: Optimizer) -> set[str]:
        """Returns the names that are left."""
        name = self.facts[holder].name
        self._follow(
            holder, Access.ITEM, "param_groups", f"{name}.param_groups", Role.HYPERPARAMETER
        )
        if optimizers.is_followed(optimizer):
            self._visit_stock_code(type(optimizer))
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

    def _visit_stock_code(self, kind: type) -> None:
        """Libraries patch optimizers, and a step is replayed even though the user did not opt
        in."""
        for base in kind.__mro__[: kind.__mro__.index(Optimizer)]:
            for namespace in (core.class_namespace(base), vars(sys.modules[base.__module__])):
                holder = self._give(namespace, base.__name__)
                for key, value in namespace.items():
                    if self._has_run(value):
                        name = f"{base.__name__}.{key}"
                        self._add(Fact(holder, Access.ITEM, key, value, name, Test.IS, value))

    def _visit_names(self, holder: int, used: set[str], role: Role = Role.STATE) -> None:
        fact = self.facts[holder]
        for name in sorted(used.intersection(fact.value) - _BOOKKEEPING):
            self._follow(
                holder, Access.ITEM, name, f"{fact.name}.{name}" if fact.name else name, role
            )
