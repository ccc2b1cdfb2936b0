"""The names that a function's code uses, which bound the state that it can have read."""

import dis
import functools
import itertools
import re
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
# By module and function. What these run leaves no names behind.
_UNSEEN_WORK = {
    ("torch._dynamo.eval_frame", "compile_wrapper"): "it calls a function of torch.compile",
    ("threading", "start"): "it starts a thread",
    ("concurrent.futures.thread", "submit"): "it gives work to another thread",
}
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}


@functools.lru_cache(maxsize=4096)
def is_fixed(file: str) -> bool:
    """Whether it is PyTorch's, Kiln's or Python's, whose globals and classes are assumed
    constant."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return is_standard or file.startswith(_FIXED_FOLDERS)


def is_own(code: CodeType) -> bool:
    return code.co_filename.startswith(_OWN_FOLDER)


def _is_generated(code: CodeType, namespace: dict[str, Any]) -> bool:
    """For a named tuple, or for a dataclass whose module is fixed."""
    is_for_tuple = str(namespace.get("__name__")).startswith("namedtuple_")
    return is_for_tuple or (
        code.co_filename == "<string>" and is_fixed(str(namespace.get("__file__")))
    )


def cause_of_unseen_work(entries: Iterable[tuple[CodeType, dict[str, Any]]]) -> str | None:
    keys = ((str(namespace.get("__name__")), code.co_name) for code, namespace in entries)
    return next(filter(None, map(_UNSEEN_WORK.get, keys)), None)


def is_all_fixed(entries: Iterable[tuple[CodeType, dict[str, Any]]]) -> bool:
    return all(is_fixed(code.co_filename) or _is_generated(code, where) for code, where in entries)


def _uses_of_names(code: CodeType) -> Iterable[tuple[dis.Instruction, dis.Instruction]]:
    """Each with the next instruction. A list that is only appended to is a log, and decides
    nothing."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        if following.argval != "append" and instruction.opcode in (*dis.hasname, *dis.hasfree):
            yield instruction, following


@dataclass
class Names:
    attributes: set[str] = field(default_factory=set)
    # By the identity of the code, which `codes` keeps alive.
    cells: dict[int, set[str]] = field(default_factory=dict)
    codes: list[CodeType] = field(default_factory=list)
    # By the identity of the namespace.
    globals: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)
    imports: set[str] = field(default_factory=set)  # of modules, inside functions
    reflects: bool = False  # it may read attributes whose names it computes
    tests_types: bool = False  # it could distinguish a proxy from a number
    _lines: dict[str, str] = field(default_factory=dict)  # where the user first wrote each name

    def line_of(self, path: str) -> str:
        """`path` is a fact's name."""
        return self._lines.get(re.sub(r"\[.*?\]", "", path).rpartition(".")[2], "")

    def learn(self, entries: Iterable[tuple[CodeType, dict[str, Any]]]) -> bool:
        """Whether any of the code is new."""
        known = len(self.codes)
        for code, namespace in entries:
            if not (id(code) in self.cells or _is_generated(code, namespace) or is_own(code)):
                self._add(code, namespace)
        return len(self.codes) > known

    def _add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.codes.append(code)
        # For getattr().
        self.attributes.update(each for each in code.co_consts if isinstance(each, str))
        if is_fixed(code.co_filename):
            self.cells[id(code)] = set(code.co_freevars)
            self.attributes.update(code.co_names)
            self.tests_types |= namespace.get("__name__") == "json.encoder"
            return
        cells = self.cells[id(code)] = set()
        used_globals = self.globals.setdefault(id(namespace), (namespace, set()))[1]
        kinds = {"DEREF": cells, "CLOSURE": cells, "GLOBAL": used_globals, "NAME": used_globals}
        is_library = "-packages/" in code.co_filename
        self.reflects |= not _REFLECTION.isdisjoint(code.co_names)
        for instruction, following in _uses_of_names(code):
            name = instruction.argval
            kind = kinds.get(instruction.opname.rpartition("_")[2], self.attributes)
            if instruction.opname == "IMPORT_NAME":
                # It may be relative.
                self.imports |= {name, f"{namespace.get('__package__')}.{name}".rstrip(".")}
            else:
                kind.add(name)
            if not is_library and instruction.positions:
                self._lines.setdefault(name, f"{code.co_filename}:{instruction.positions.lineno}")
                is_type = name == "type" and kind is used_globals
                self.tests_types |= is_type and following.argval not in ("self", "cls")
