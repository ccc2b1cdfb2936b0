"""The places where a walk found its objects. Proxies replace those for the length of one call."""

from typing import Any

from torch_kiln._replay.facts import WRITERS, Access, read
from torch_kiln._replay.numbers import Number
from torch_kiln._replay.walk import Walk


class Places:
    """What each fact's place holds as far as the observation knows."""

    def __init__(self, walk: Walk, roots: list[Any]) -> None:
        self._facts = walk.facts
        self._roots = roots
        self._class_namespaces = walk.class_namespaces
        self.proxies: dict[int, Number] = {}
        self.held = [fact.value for fact in walk.facts]

    def read(self, index: int) -> object:
        fact = self._facts[index]
        if not fact.has_place:
            return self.held[index]
        return read(fact.access, self.held[fact.parent], fact.key)

    def can_write(self, index: int) -> bool:
        fact = self._facts[index]
        if fact.access is Access.ROOT:
            return True
        if fact.parent in self._class_namespaces:
            # Python's cache of attributes would keep a pointer to the old value.
            return False
        holder = self.held[fact.parent]
        if isinstance(holder, tuple):
            is_known = type(holder) is tuple or hasattr(holder, "_make")
            return is_known and self.can_write(fact.parent)
        # The attributes of a partial are fixed.
        return fact.access in WRITERS and not (fact.access is Access.ATTRIBUTE and callable(holder))

    def write(self, index: int, value: object) -> None:
        """A tuple is replaced by another."""
        fact = self._facts[index]
        self.held[index] = value
        if fact.access is Access.ROOT:
            self._roots[fact.key] = value
        elif isinstance(holder := self.held[fact.parent], tuple):
            items = (*holder[: fact.key], value, *holder[fact.key + 1 :])
            self.write(fact.parent, getattr(holder, "_make", tuple)(items))
        else:
            WRITERS[fact.access](holder, fact.key, value)

    def is_untouched(self, index: int) -> bool:
        """Whether the place, and the tuples around it, still hold what was put there."""
        fact = self._facts[index]
        is_in_tuple = fact.parent >= 0 and isinstance(self.held[fact.parent], tuple)
        return self.read(index) is self.held[index] and (
            not is_in_tuple or self.is_untouched(fact.parent)
        )

    def install(self, proxies: dict[int, Any]) -> None:
        for index, proxy in proxies.items():
            self.write(index, proxy)

    def restore(self, proxies: dict[int, Any]) -> None:
        for index, proxy in proxies.items():
            if self.held[index] is proxy and self.is_untouched(index):
                self.write(index, proxy.value)
