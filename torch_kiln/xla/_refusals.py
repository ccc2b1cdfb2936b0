"""Stubs for the names of torch_xla that mean nothing in Kiln.

Each reason completes the sentence "Kiln ...".
"""

from dataclasses import dataclass
from typing import NoReturn

NO_TPUS = "has no PJRT devices, such as TPUs"
NO_SPMD = "has one device in a process, and no SPMD sharding"


def refuse(name: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"{name} has no counterpart in Kiln, which {reason}.")


class Refusal(type):
    """A class, so that it can appear in annotations, `isinstance` and lists of bases."""

    qualified_name: str
    reason: str

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        refuse(cls.qualified_name, cls.reason)

    def __getattr__(cls, attribute: str) -> "Refusal":
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return refusal(f"{cls.qualified_name}.{attribute}", cls.reason)


def refusal(name: str, reason: str) -> Refusal:
    return Refusal(name.rpartition(".")[2], (), {"qualified_name": name, "reason": reason})


@dataclass(frozen=True)
class NoEffect:
    """Marks a hint that can be ignored without changing any result."""

    value: object
    reason: str
