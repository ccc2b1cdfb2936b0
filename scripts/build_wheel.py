"""Builds a manylinux wheel for one minor release of Python and of PyTorch."""

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from releases import ROOT, make_environment, release, requirement_of, series_of

THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
THIS_TORCH = series_of(importlib.metadata.version("torch"))
# The system packages whose code the wheel contains.
BUNDLED = ["llvm-19-dev", "libxxhash-dev", "libzstd-dev"]


def python_release(text: str) -> str:
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a minor release from 3.11 on")
    return text


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, stdout=sys.stderr)


def compile_wheel(torch: str, python: str, folder: Path) -> Path:
    # Build folders are as deep as build/, so that ccache serves what has been compiled there.
    build = ROOT / "build-wheel"
    interpreter = Path(sys.executable)
    if (torch, python) != (THIS_TORCH, THIS_PYTHON):
        build = ROOT / f"build-wheel-torch{torch}-python{python}"
        requirements = [requirement_of(torch), "scikit-build-core"]
        interpreter = make_environment(build / "environment", python, *requirements)
    run(
        *(interpreter, "-m", "pip", "wheel", ".", "--wheel-dir", folder),
        *("--disable-pip-version-check", "--no-build-isolation", "--no-deps"),
        f"--config-settings=build-dir={build}",
        "--config-settings=cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache",
        CCACHE_BASEDIR=str(ROOT),
        CXX=os.environ.get("CXX", "c++"),
    )
    (wheel,) = folder.glob("*.whl")
    return wheel


def make_portable(wheel: Path, folder: Path) -> Path:
    """Bundles the shared libraries that manylinux lacks. PyTorch's come from the installed one."""
    excluded = ("--exclude", "libtorch*.so", "--exclude", "libc10.so")
    tools = Path(sys.executable).parent  # has patchelf, which is too old in Debian
    repair = (tools / "auditwheel", "repair", *excluded, "--wheel-dir", folder, wheel)
    run(*repair, PATH=f"{tools}:{os.environ['PATH']}")
    (repaired,) = folder.glob("*.whl")
    return repaired


def pin_and_pack(wheel: Path, series: str, folder: Path, destination: Path) -> None:
    """The source supports a range of releases, but a binary only the one it was compiled for."""
    run(sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel)
    (metadata,) = folder.glob("*/*.dist-info/METADATA")
    pinned = f"Requires-Dist: {requirement_of(series)}"
    metadata.write_text(re.sub(r"(?m)^Requires-Dist: torch[<>].*", pinned, metadata.read_text()))
    for package in BUNDLED:
        shutil.copy(f"/usr/share/doc/{package}/copyright", metadata.parent / "licenses" / package)
    destination.mkdir(parents=True, exist_ok=True)
    # The build tag keeps the wheels of different PyTorch releases apart.
    options = ("--build-number", series.replace(".", "") + "torch", "--dest-dir", destination)
    run(sys.executable, "-m", "wheel", "pack", *options, metadata.parent.parent)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="dist", help="default: dist")
    parser.add_argument("--torch", type=release, default=THIS_TORCH, help="default: %(default)s")
    parser.add_argument(
        "--python", type=python_release, default=THIS_PYTHON, help="default: %(default)s"
    )
    parser.add_argument(
        "--with",
        action="append",
        dest="others",
        metavar="REQUIREMENT",
        help="also download this package's wheel, for a machine without a network",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        wheel = compile_wheel(options.torch, options.python, work / "compiled")
        wheel = make_portable(wheel, work / "repaired")
        pin_and_pack(wheel, series_of(options.torch), work / "unpacked", options.folder.resolve())
    if options.others:
        download = (sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:")
        places = ("--python-version", options.python, "--dest", options.folder.resolve())
        run(*download, *places, *options.others)


if __name__ == "__main__":
    main()
