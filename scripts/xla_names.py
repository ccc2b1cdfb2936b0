"""Writes the table of torch_xla's names at the end of docs/xla.md.

    pip install --no-deps --target FOLDER torch_xla==2.9.0
    python scripts/xla_names.py FOLDER

The wheel is parsed and never imported. Without a folder, the names are those already in the table.
It fails for a name that neither works nor refuses, and for a function whose parameters differ.
"""

import argparse
import ast
import collections
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch_kiln
from torch_kiln.xla._names import ALIASES, VERSION
from torch_kiln.xla._refusals import NoEffect, Refusal

PAGE = Path(__file__).parent.parent / "docs/xla.md"
MARK = "<!-- scripts/xla_names.py writes the rest of this page. -->\n"
OWN_HEADING = "### Earlier releases and private calls"
NOT_INTERFACE = ("TypeVar", "logging.getLogger")

# For each module its names, with the parameters of those that are functions or classes.
Names = dict[str, dict[str, list[str] | None]]


def parameters_of(node: ast.FunctionDef | ast.ClassDef) -> list[str] | None:
    if isinstance(node, ast.FunctionDef):
        return [each.arg for each in node.args.args]
    constructors = [each for each in node.body if getattr(each, "name", "") == "__init__"]
    return parameters_of(constructors[-1])[1:] if constructors else None


def definitions(path: Path) -> Iterator[tuple[str, list[str] | None]]:
    """What a file defines, and what a package takes from its own files."""
    for node in ast.parse(path.read_text()).body:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                yield node.name, parameters_of(node)
            case ast.Assign(value=ast.Call(func=maker)) if ast.unparse(maker) in NOT_INTERFACE:
                pass
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                yield name, None
            case ast.ImportFrom(str(module), names, 1) if path.stem == "__init__":
                if (source := path.with_name(f"{module}.py")).exists():
                    found = dict(definitions(source))
                    for each in names:
                        name = each.asname or each.name
                        yield from found.items() if name == "*" else [(name, found.get(each.name))]


def names_in_wheel(folder: Path) -> Names:
    if not (folder / f"torch_xla-{VERSION}.dist-info").is_dir():
        sys.exit(f"{folder} does not hold torch_xla {VERSION}")
    result = {}
    for path in folder.glob("torch_xla/**/*.py"):
        module = ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in module:
            result[module] = {name: each for name, each in definitions(path) if name[0] != "_"}
    return result


def names_in_table(page: str) -> Names:
    result: Names = collections.defaultdict(dict)
    table = page.partition(MARK)[2].partition(OWN_HEADING)[0]
    for module, names in re.findall(r"^\| `(\S+)` \| (.*?) \|", table, re.MULTILINE):
        result[module] |= dict.fromkeys(re.findall(r"`(\w+)`", names))
    return result


def status(module: str, name: str, expected: list[str] | None) -> str:
    value = getattr(importlib.import_module(module), name)
    if isinstance(value, Refusal):
        return f"refuses: Kiln {value.reason}"
    if expected is not None:
        found = inspect.signature(value).parameters
        if "kwargs" not in found and list(found)[: len(expected)] != expected:
            sys.exit(f"{module}.{name} takes {list(found)}, but the wheel's takes {expected}")
    entry = ALIASES[module][name]
    return f"has no effect: Kiln {entry.reason}" if isinstance(entry, NoEffect) else "works"


def table_of(names: Names) -> str:
    rows, counts = collections.defaultdict(list), collections.Counter()
    for module in sorted(names):
        importlib.import_module(module)
        if not names[module]:
            rows[module, "imports"] = []
        for name in sorted(names[module], key=lambda name: (name.lower(), name)):
            verdict = status(module, name, names[module][name])
            rows[module, verdict].append(f"`{name}`")
            counts[verdict.partition(":")[0]] += 1
    lines = [
        f"Of {counts.total()} names, {counts['works']} work, {counts['has no effect']} have no"
        f" effect, and {counts['refuses']} refuse.\n",
        "| Module | Names | In Kiln |\n|---|---|---|",
        *(f"| `{key[0]}` | {', '.join(row) or 'none'} | {key[1]} |" for key, row in rows.items()),
    ]
    return "\n".join(lines) + "\n"


def rewritten(page: str, names: Names) -> str:
    torch_kiln.xla.install(force=True)
    own = {
        module: dict.fromkeys(rest)
        for module, table in ALIASES.items()
        if (rest := table.keys() - names.get(module, {}).keys())
    }
    text = page.partition(MARK)[0]
    return f"{text}{MARK}\n{table_of(names)}\n{OWN_HEADING}\n\n{table_of(own)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, nargs="?", help="where the wheel is installed")
    folder, page = parser.parse_args().folder, PAGE.read_text()
    PAGE.write_text(rewritten(page, names_in_wheel(folder) if folder else names_in_table(page)))
