"""Checks that the includes in csrc/ point one way."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The folders that each may include from, besides itself and support.
BELOW = {
    "python": {
        "embedding",
        "device",
        "capture",
        "record",
        "operators",
        "runtime",
        "cpu",
        "compiler",
        "graph",
    },
    "embedding": {"cpu"},
    "device": {"capture", "record", "operators", "runtime", "compiler", "graph"},
    "capture": {"record", "operators", "runtime", "compiler", "graph"},
    "record": {"operators", "runtime", "compiler", "graph"},
    "operators": {"runtime", "compiler", "graph"},
    "runtime": {"cpu", "cuda", "compiler", "graph"},
    "cpu": {"codegen", "compiler", "graph"},
    "cuda": {"codegen", "compiler", "graph"},
    "codegen": {"compiler", "graph"},
    "compiler": {"graph"},
    "graph": set(),
    "support": set(),
}
# Headers that only some folders or files may include.
OWNERS = {
    r"llvm/": {"codegen", "cpu", "cuda"},
    r"cuda/": {"cuda", "runtime/choose_target.cpp"},
    r"Python\.h|pybind11/|torch/csrc/utils/pybind": {"python"},
}


def faults(root: Path) -> Iterator[str]:
    for path in sorted([*root.rglob("*.h"), *root.rglob("*.cpp")]):
        name = path.relative_to(root)
        folder = name.parts[0]
        if folder not in BELOW:
            yield f"{name}: {folder} is not in the table of {Path(__file__).name}"
            continue
        allowed = {folder, "support", *BELOW[folder]}
        for mark, header in re.findall(r'^#include ([<"])([^>"]+)', path.read_text(), re.MULTILINE):
            is_upward = mark == '"' and header.split("/")[0] not in allowed
            is_foreign = any(
                re.match(pattern, header) and owners.isdisjoint({folder, str(name)})
                for pattern, owners in OWNERS.items()
            )
            if is_upward or is_foreign:
                yield f"{name}: {folder} must not include {header}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent / "csrc")) or None)
