"""The importer that serves torch_xla's modules from the tables of names."""

import importlib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from torch_kiln.xla._absent import REFUSED_MODULES, REFUSED_NAMES
from torch_kiln.xla._names import ALIASES
from torch_kiln.xla._refusals import NoEffect, refusal

_PACKAGES = {name.rpartition(".")[0] for name in ALIASES}


def _why_refused(name: str) -> str | None:
    """A module's reason covers all that lies inside it."""
    while name and name not in REFUSED_MODULES:
        name = name.rpartition(".")[0]
    return REFUSED_MODULES.get(name)


def _is_served(module: str) -> bool:
    return module in ALIASES or module in _PACKAGES


def _unknown(name: str) -> str:
    return f"{name} has no counterpart in Kiln, which stands in for torch_xla here."


class _Module(ModuleType):
    def __getattr__(self, attribute: str) -> object:
        name = f"{self.__name__}.{attribute}"
        if _is_served(name) or name in REFUSED_MODULES:
            return importlib.import_module(name)
        reason = REFUSED_NAMES.get(name) or _why_refused(name)
        if reason is None or attribute.startswith("__"):
            raise AttributeError(_unknown(name))
        return vars(self).setdefault(attribute, refusal(name, reason))


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "torch_xla":
            return None
        if not _is_served(fullname) and _why_refused(fullname) is None:
            raise ModuleNotFoundError(_unknown(fullname), name=fullname)
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        for name, entry in ALIASES.get(module.__name__, {}).items():
            setattr(module, name, entry.value if isinstance(entry, NoEffect) else entry)


FINDER = _Finder()
