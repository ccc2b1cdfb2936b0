"""The wording that errors share."""

import operator
from collections.abc import Sequence
from typing import NoReturn

from torch_kiln._frames import inline_only

inline_only()

Path = tuple[str, ...]

# What PyTorch raises. Other types may not be constructible from a message.
_PLAIN = (RuntimeError, NotImplementedError, IndexError, TypeError, ValueError)


def at(path: Path) -> str:
    if not path:
        return ""
    return f"key {path[0] if len(path) == 1 else path!r}: "


def expected(path: Path, wanted: str, found: str) -> str:
    return f"{at(path)}expected {wanted}, found {found}"


def sizes(shape: Sequence[int]) -> str:
    # Dynamo can format a symbolic size only once it has been made a constant.
    return str(tuple([operator.index(size) for size in shape]))


def kind(value: object) -> str:
    return type(value).__name__


def raise_at(path: Path, error: Exception) -> NoReturn:
    """Raises an error that arose in one leaf again, with that leaf's path."""
    if type(error) in _PLAIN:
        raise type(error)(f"{at(path)}{error}") from error
    error.add_note(f"{at(path)}raised for this leaf")
    raise error
