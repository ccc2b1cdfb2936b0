"""A fact is like a Dynamo guard: the path from a call to an object, and a test for a replay."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MISSING = object()


class Access(enum.IntEnum):
    ROOT = 0  # the function, its `args` or its `kwargs`
    GIVEN = 1  # the key itself
    ITEM = 2  # of a dict, by name
    NEXT_KEY = 3  # of a dict, all of whose entries have facts
    NEXT_VALUE = 4
    INDEX = 5
    ATTRIBUTE = 6
    NAMESPACE = 7  # the `__dict__`
    CELL = 8  # of a function's closure
    GRADIENT = 9
    HOOKS = 10
    ACCUMULATION_HOOKS = 11
    SELF = 12  # the parent's object, for another test
    CALL = 13  # what the key returns for the parent's object


class Test(enum.IntEnum):
    ANY = 0
    IS = 1
    EQUAL = 2
    TYPE = 3
    SIZED = 4  # a type and a length
    CODE = 5  # a function's
    SAME = 6  # as the object of an earlier fact
    TENSOR = 7  # a type and a layout
    CONTENTS = 8  # the bytes of a tensor or an array of the host
    AMBIENT = 9  # not of the object: grad mode, autocast and similar settings


Row = tuple[int, Access, object, Test, object]


def _set_cell(function: Any, index: int, value: object) -> None:
    function.__closure__[index].cell_contents = value


_READERS: dict[Access, Callable[[Any, Any], object]] = {
    Access.ITEM: dict.__getitem__,
    Access.NEXT_VALUE: dict.__getitem__,
    Access.INDEX: lambda holder, index: holder[index],
    Access.ATTRIBUTE: object.__getattribute__,
    Access.CELL: lambda function, index: function.__closure__[index].cell_contents,
    Access.GRADIENT: lambda tensor, _: tensor.grad,
    Access.HOOKS: lambda tensor, _: tensor._backward_hooks,
    Access.ACCUMULATION_HOOKS: lambda tensor, _: tensor._post_accumulate_grad_hooks,
}

WRITERS: dict[Access, Callable[[Any, Any, Any], None]] = {
    Access.ITEM: dict.__setitem__,
    Access.NEXT_VALUE: dict.__setitem__,
    Access.INDEX: lambda holder, index, value: holder.__setitem__(index, value),
    Access.ATTRIBUTE: object.__setattr__,
    Access.CELL: _set_cell,
    Access.GRADIENT: lambda tensor, _, value: setattr(tensor, "grad", value),
}


def read(access: Access, holder: object, key: object) -> object:
    try:
        return _READERS[access](holder, key)
    except (AttributeError, LookupError, ValueError):
        return MISSING


@dataclass(slots=True)
class Fact:
    parent: int
    access: Access
    key: Any
    value: Any
    name: str  # as the user would write it
    test: Test = Test.ANY
    expected: object = None
    key_fact: int = -1  # for the value of a dict's entry

    @property
    def has_place(self) -> bool:
        return self.access in _READERS

    def row(self) -> Row:
        """It refers to no tensor."""
        key = self.key_fact if self.access is Access.NEXT_VALUE else self.key
        return self.parent, self.access, key, self.test, self.expected


def signature_of(row: Row) -> object:
    """Equal for rows that make the same test. It is valid while the row is alive."""
    parent, access, key, test, expected = row
    if test in (Test.IS, Test.CODE):
        expected = id(expected)
    elif test is Test.EQUAL:
        expected = type(expected), repr(expected) if isinstance(expected, float) else expected
    return parent, access, id(key) if access is Access.GIVEN else key, test, expected
