"""Runs clang-tidy over the C++ units that changed since they last passed.

A unit is a folder's files, as in the build, so PyTorch's headers are read once for all of them.
Needs a current build, whose dependency log tells which headers each unit reads.
"""

import bisect
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CLANG_TIDY = "clang-tidy-22"
ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
WORK = BUILD / "clang-tidy"
SOURCE_FOLDERS = (ROOT / "csrc", ROOT / "tests")


@dataclass(frozen=True)
class Unit:
    name: str
    flags: list[str]
    files: list[Path]  # all of the project's that it reads

    @property
    def sources(self) -> list[Path]:
        return [file for file in self.files if file.suffix == ".cpp"]

    def fingerprint(self) -> str:
        """A digest of everything in the project that decides its findings."""
        contents = [
            file.read_bytes() for file in (ROOT / ".clang-tidy", Path(__file__), *self.files)
        ]
        everything = output_of(CLANG_TIDY, "--version"), self.flags, contents
        return hashlib.sha256(repr(everything).encode()).hexdigest()


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=BUILD, text=True)


def units() -> list[Unit]:
    found = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        _, *flags, _, output, _, source = shlex.split(entry["command"])
        names = output_of("ninja", "-t", "deps", output).splitlines()[1:]
        read = {Path(os.path.normpath(BUILD / name.strip())) for name in names}
        files = [file for file in read if any(map(file.is_relative_to, SOURCE_FOLDERS))]
        # Units of different targets may have the same name.
        target = Path(output).parts[1].removesuffix(".dir")
        found.append(Unit(f"{target}.{Path(source).stem}", flags, sorted(files)))
    return found


def joined(sources: list[Path]) -> tuple[str, list[int]]:
    """Their text as one file, and the number of lines before each. Some checks look only at the
    main file, so they would miss sources that were included."""
    lines: list[str] = []
    starts = []
    for source in sources:
        starts.append(len(lines))
        included = {line for line in lines if line.startswith("#include")}
        lines += ["" if line in included else line for line in source.read_text().splitlines()]
    return "\n".join(lines) + "\n", starts


def check(unit: Unit) -> bool:
    stamp, file = WORK / f"{unit.name}.stamp", WORK / f"{unit.name}.cpp"
    fingerprint = unit.fingerprint()
    if stamp.exists() and stamp.read_text() == fingerprint:
        return True

    text, starts = joined(unit.sources)
    file.write_text(text)
    flags = [*unit.flags, *sorted({f"-iquote{source.parent}" for source in unit.sources})]
    command = [CLANG_TIDY, "--quiet", f"--config-file={ROOT}/.clang-tidy", file, "--", *flags]
    result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)

    def place(match: re.Match[str]) -> str:
        at = bisect.bisect_left(starts, int(match[1])) - 1
        return f"{unit.sources[at]}:{int(match[1]) - starts[at]}"

    if result.returncode != 0:
        findings = re.sub(rf"{re.escape(str(file))}:(\d+)", place, result.stdout + result.stderr)
        print(f"clang-tidy: {unit.name} failed\n{findings}", flush=True)
        return False
    print(f"clang-tidy: {unit.name} passed", flush=True)
    stamp.write_text(fingerprint)
    return True


def main() -> int:
    found = units()
    written = {source for folder in SOURCE_FOLDERS for source in folder.rglob("*.cpp")}
    for source in written.difference(*(unit.sources for unit in found)):
        sys.exit(f"{source.relative_to(ROOT)} is not part of the build: see CMakeLists.txt")
    WORK.mkdir(exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(check, found))) else 1


if __name__ == "__main__":
    sys.exit(main())
