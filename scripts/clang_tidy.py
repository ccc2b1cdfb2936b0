"""Runs clang-tidy over the C++ units that changed since they last passed.

Needs a current build, whose dependency log tells which headers each unit reads.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG_TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
SOURCE_FOLDERS = (ROOT / "csrc", ROOT / "tests" / "cpp")


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=BUILD, text=True)


def compile_commands() -> dict[Path, list[str]]:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    return {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}


def dependencies_by_object() -> dict[str, list[str]]:
    records = (block.splitlines() for block in output_of("ninja", "-t", "deps").split("\n\n"))
    return {
        lines[0].partition(": #deps")[0]: [line.strip() for line in lines[1:]]
        for lines in records
        if lines
    }


def fingerprints(units: list[Path]) -> dict[Path, str]:
    """A digest of everything in the project that decides each unit's findings."""
    commands = compile_commands()
    dependencies = dependencies_by_object()
    shared = [*ROOT.glob(".clang-tidy"), *sources(".clang-tidy")]
    project_files = {str(path) for path in sources("*") if path.is_file()}
    version = output_of(CLANG_TIDY, "--version")

    digests = {}
    for unit in units:
        if unit not in commands:
            sys.exit(f"{unit.relative_to(ROOT)} is not part of the build: see CMakeLists.txt")
        command = commands[unit]
        read = dependencies[command[command.index("-o") + 1]]
        files = project_files.intersection(os.path.normpath(BUILD / name) for name in read)
        contents = [Path(file).read_bytes() for file in (unit, *shared, *sorted(files))]
        digests[unit] = hashlib.sha256(repr((version, command, contents)).encode()).hexdigest()
    return digests


def sources(pattern: str) -> list[Path]:
    return sorted(path for folder in SOURCE_FOLDERS for path in folder.rglob(pattern))


def check(unit: Path, fingerprint: str) -> bool:
    name = unit.relative_to(ROOT)
    stamp = BUILD / "clang-tidy" / f"{name}.stamp"
    if stamp.exists() and stamp.read_text() == fingerprint:
        return True

    command = [CLANG_TIDY, "--quiet", "-p", str(BUILD), str(unit)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"clang-tidy: {name} failed\n{result.stdout}{result.stderr}", flush=True)
        return False
    print(f"clang-tidy: {name} passed", flush=True)
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.write_text(fingerprint)
    return True


def main() -> int:
    digests = fingerprints(sources("*.cpp"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, digests, digests.values()))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
