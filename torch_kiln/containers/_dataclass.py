"""The container whose keys are the annotated fields of a class."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, dataclass_transform

import numpy as np
from torch import Tensor

from torch_kiln._frames import inline_only
from torch_kiln.containers._container import TensorContainer
from torch_kiln.containers._dict import TensorDict, admit, as_dict
from torch_kiln.containers._errors import Path, expected, kind
from torch_kiln.containers._tree import Device, Key, Tree, in_order

inline_only()

_STORAGE = Tree.__slots__


@dataclasses.dataclass(kw_only=True)
class _Arguments:
    """As fields, these reach the constructor through `dataclasses.replace`."""

    shape: Sequence[int]
    device: Device | None = None


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class TensorDataClass(TensorContainer):
    """Subclass it, annotate fields, and construct it with them, `shape` and perhaps `device`.

    A field that holds a tensor or a container takes part in operations. Any other is passed on.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]] = dict(_Arguments.__dataclass_fields__)
    __dataclass_params__: ClassVar[Any] = vars(_Arguments)["__dataclass_params__"]
    _fields: ClassVar[dict[str, dataclasses.Field[Any]]] = {}
    _tensor_fields: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        for name in inspect.get_annotations(cls):
            if hasattr(TensorDataClass, name):
                wanted = f"a field of {cls.__name__} with a name of its own"
                raise TypeError(expected((name,), wanted, "that of an attribute of containers"))
        dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=True)

        inherited: dict[str, dataclasses.Field[Any]] = {}
        for base in reversed(cls.__mro__[1:]):
            inherited |= vars(base).get("_fields", {})
        cls._fields = {}
        for field in dataclasses.fields(cls):
            if field.name in _Arguments.__dataclass_fields__:
                continue
            if isinstance(field.default, property):
                # A field that is annotated again keeps its default, as in any dataclass.
                field.default = inherited[field.name].default
                field.default_factory = inherited[field.name].default_factory
            cls._fields[field.name] = field
            setattr(cls, field.name, _accessor(field.name))
        cls._tensor_fields = frozenset(
            name for name, field in cls._fields.items() if _names_tensors(field.type)
        )
        # A redundant @dataclass leaves a constructor alone only if it is the class's own.
        cls.__init__ = cls.__init__  # type: ignore[method-assign]
        super().__init_subclass__(**options)

    def __init__(
        self, *, shape: Sequence[int], device: Device | None = None, **values: Any
    ) -> None:
        self._start(shape, device)
        for name, field in self._fields.items():
            if name in values:
                continue
            if field.default is not dataclasses.MISSING:
                values[name] = field.default
            elif field.default_factory is not dataclasses.MISSING:
                values[name] = field.default_factory()
            elif field.init:
                raise TypeError(
                    expected((name,), f"a value for this field of {kind(self)}", "none")
                )
        for name in sorted(values):
            self._store(name, values[name], (name,))
        self.__post_init__()

    def __post_init__(self) -> None:
        """Runs after the constructor, and not for the results of operations."""

    def _store(self, key: str, value: Any, path: Path) -> None:
        if key not in self._fields:
            wanted = f"one of {kind(self)}'s fields {list(self._fields)}"
            raise TypeError(expected(path, wanted, repr(key)))
        data = {name: child for name, child in self._data.items() if name != key}
        static = {name: each for name, each in self._static.items() if name != key}
        if holds_arrays(value) or (key in self._tensor_fields and value is not None):
            data[key] = admit(self, value, path)
        else:
            static[key] = value
        self._fill(in_order(data), in_order(static), self._shape, self._device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _STORAGE:
            super().__setattr__(name, value)
        else:
            self._store(name, value, (name,))

    def select(self, *keys: Key) -> TensorDict:
        return as_dict(self, self._data).select(*keys)

    def exclude(self, *keys: Key) -> TensorDict:
        return as_dict(self, self._data).exclude(*keys)

    def flatten_keys(self, separator: str = ".") -> TensorDict:
        return as_dict(self, self._data).flatten_keys(separator)


def holds_arrays(value: object) -> bool:
    """Such a value must not be passed on as it is, since it would silently miss every operation."""
    if isinstance(value, (Tensor, Tree, np.ndarray)):
        return True
    if isinstance(value, Mapping):
        return any(holds_arrays(each) for each in value.values())
    return isinstance(value, (list, tuple)) and any(holds_arrays(each) for each in value)


def _names_tensors(annotation: object) -> bool:
    if isinstance(annotation, type):
        return issubclass(annotation, (Tensor, Tree))
    return annotation in ("Tensor", "torch.Tensor", "TensorDict", Tensor | None, TensorDict | None)


def _accessor(name: str) -> property:
    def get(self: Tree) -> Any:
        if name in self._data:
            return self._data[name]
        if name in self._static:
            return self._static[name]
        raise AttributeError(f"the field {name!r} of this {kind(self)} has not been set")

    return property(get)
