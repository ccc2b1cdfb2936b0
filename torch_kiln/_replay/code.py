"""The names that a function's code has used, which say what it can have looked at."""

import dis
import functools
import itertools
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch

_OWN_FOLDER = f"{Path(__file__).parent}/"
_FIXED_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/", "<frozen ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"


@functools.lru_cache(maxsize=4096)
def is_fixed(file: str) -> bool:
    """Whether it is PyTorch's, Kiln's or Python's, whose globals and classes are taken to stay."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return is_standard or file.startswith(_FIXED_FOLDERS)


def _names_by_kind(code: CodeType) -> Iterable[tuple[str, str]]:
    """A list that is only appended to is a log, and decides nothing."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        if following.argval != "append" and instruction.opcode in (*dis.hasname, *dis.hasfree):
            yield instruction.opname.rpartition("_")[2], instruction.argval


@dataclass
class Names:
    attributes: set[str] = field(default_factory=set)
    # By the identity of the code, which `codes` keeps alive.
    cells: dict[int, set[str]] = field(default_factory=dict)
    codes: list[CodeType] = field(default_factory=list)
    # By the identity of the namespace.
    globals: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)

    def learn(self, entries: Iterable[tuple[CodeType, dict[str, Any]]]) -> bool:
        """Whether any of the code is new."""
        known = len(self.codes)
        for code, namespace in entries:
            is_generated = str(namespace.get("__name__")).startswith("namedtuple_")
            if not (
                id(code) in self.cells or is_generated or code.co_filename.startswith(_OWN_FOLDER)
            ):
                self._add(code, namespace)
        return len(self.codes) > known

    def _add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.codes.append(code)
        # For getattr().
        self.attributes.update(each for each in code.co_consts if isinstance(each, str))
        if is_fixed(code.co_filename):
            self.cells[id(code)] = set(code.co_freevars)
            self.attributes.update(code.co_names)
            return
        cells = self.cells[id(code)] = set()
        used_globals = self.globals.setdefault(id(namespace), (namespace, set()))[1]
        kinds = {"DEREF": cells, "CLOSURE": cells, "GLOBAL": used_globals, "NAME": used_globals}
        for kind, name in _names_by_kind(code):
            kinds.get(kind, self.attributes).add(name)
