"""Shows that the fuzzer can fail: plants each fault in a copy of the project, and runs it there."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("CMakeLists.txt", "cmake", "csrc", "tests", "torch_kiln")
PROGRAMS = 3000
# A file, a piece of it, and what replaces that piece.
FAULTS = {
    "fusion ignores a write that overlaps a read": (
        "csrc/compiler/merge.cpp",
        "if (!conflict(first, second)) continue;",
        "if (!conflict(first, second) || first.prim == Prim::Load) continue;",
    ),
    "a kernel's key leaves out its strides' kinds": (
        "csrc/compiler/ir.cpp",
        "static_cast<int64_t>(access.inner) * 2 + ",
        "int{access.inner == InnerStride::Broadcast} * 2 + ",
    ),
    "a plan is reused without checking its offsets": (
        "csrc/compiler/plan.cpp",
        "== check.difference;",
        "== check.difference || true;",
    ),
    "a kernel's tail stores one element too many": (
        "csrc/cpu/codegen/vector_builder.cpp",
        "CreateICmpSLT(lane_numbers(",
        "CreateICmpSLE(lane_numbers(",
    ),
}


def is_caught(copy: Path, file: str, right: str, wrong: str) -> bool:
    original = (ROOT / file).read_text()
    if original.count(right) != 1:
        sys.exit(f"{file} no longer has exactly one {right!r}")
    (copy / file).write_text(original.replace(right, wrong))
    subprocess.run(["ninja", "-C", copy / "build", "--quiet", "_C"], check=True)
    (copy / file).write_text(original)
    # With site's hooks, the editable install would bring the checkout's package instead.
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("platlib")}
    command = [sys.executable, "-S", "-m", "tests.fuzz", "--programs", str(PROGRAMS), "--no-shrink"]
    result = subprocess.run(
        command, cwd=copy, env=environment, capture_output=True, text=True, check=False
    )
    return result.returncode != 0 and "Failing test case" in result.stderr


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="kiln-faults-") as folder:
        copy = Path(folder)
        for part in PARTS:
            (shutil.copytree if (ROOT / part).is_dir() else shutil.copy)(ROOT / part, copy / part)
        # With PyTorch at the same relative path, ccache finds all that the checkout has built.
        (copy / ".venv").symlink_to(sys.prefix)
        options = ["-DKILN_DEVELOP=ON", f"-DPython_EXECUTABLE={copy}/.venv/bin/python"]
        subprocess.run(
            ["cmake", "-B", "build", "-G", "Ninja", *options],
            cwd=copy,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        missed = 0
        for name, fault in FAULTS.items():
            caught = is_caught(copy, *fault)
            print(f"{'caught' if caught else 'MISSED'}: {name}", flush=True)
            missed += not caught
    return missed


if __name__ == "__main__":
    sys.exit(main())
