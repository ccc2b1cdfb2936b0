"""Builds and tests Kiln against each supported release of PyTorch.

Each release gets a copy of the checkout in build/matrix/, with its own environment and build.
"""

import argparse
import filecmp
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from releases import PROJECT, ROOT, SERIES, make_environment, release, requirement_of
from tabulate import tabulate


def source_files(tree: Path) -> set[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=tree, text=True).split("\0")
    return {name for name in names if (tree / name).is_file()}


def copy_checkout(copy: Path) -> None:
    """Leaves unchanged files alone, so that the next build is incremental."""
    subprocess.run(["git", "init", "--quiet", copy], check=True)
    names = source_files(ROOT)
    for name in source_files(copy) - names:
        (copy / name).unlink()
    for name in names:
        if not (copy / name).exists() or not filecmp.cmp(ROOT / name, copy / name, shallow=False):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)


def run_tests(version: str, pytest_arguments: list[str]) -> tuple[bool, str]:
    copy = ROOT / "build/matrix" / version
    log = copy.parent / f"{version}.log"
    print(f"Testing with PyTorch {version}, into {log}", file=sys.stderr)
    copy_checkout(copy)
    torch = requirement_of(version)
    requirements = [torch, *PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]]
    make_environment(copy / ".venv", sys.executable, *requirements)
    (copy / ".venv/torch.requirement").write_text(torch)
    with log.open("w") as output:
        status = subprocess.run(
            [copy / "dev", "test", *pytest_arguments],
            env=os.environ | {"KILN_DEV_TORCH": torch},
            stdout=output,
            stderr=subprocess.STDOUT,
            check=False,
        ).returncode
    totals = re.findall(r"^=* ?(\d+ \w+.*) in [\d.]+s", log.read_text(), re.MULTILINE)
    return status == 0, totals[-1] if totals else "did not reach the Python tests"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="./dev matrix", description=__doc__, epilog="Other arguments go to pytest."
    )
    parser.add_argument("--torch", nargs="+", type=release, default=SERIES, help="default: all")
    options, pytest_arguments = parser.parse_known_args()
    results = {version: run_tests(version, pytest_arguments) for version in options.torch}
    rows = [(version, "yes" if ok else "NO", totals) for version, (ok, totals) in results.items()]
    print(tabulate(rows, ["PyTorch", "Passes", "Python tests"], "pipe", disable_numparse=True))
    sys.exit(not all(ok for ok, _ in results.values()))


if __name__ == "__main__":
    main()
