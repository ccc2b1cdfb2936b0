"""The PyTorch releases that Kiln supports, and environments that have one of them."""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(TORCH_REQUIREMENT,) = (each for each in PROJECT["dependencies"] if each.startswith("torch>="))
SERIES = [f"2.{minor}" for minor in range(*map(int, re.findall(r"2\.(\d+)", TORCH_REQUIREMENT)))]


def release(text: str) -> str:
    """An argument that names a minor release, as in 2.14, or a patch release, as in 2.14.1."""
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", text) or series_of(text) not in SERIES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SERIES)}")
    return text


def series_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def requirement_of(version: str) -> str:
    return f"torch=={version}.*" if version in SERIES else f"torch=={version}"


def make_environment(folder: Path, python: str, *requirements: str) -> Path:
    """Returns its interpreter. uv shares the files of PyTorch's large dependencies among them."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    interpreter = folder / "bin/python"
    if not interpreter.exists():
        subprocess.run([*uv, "venv", "--seed", "--python", python, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", interpreter, *requirements], check=True)
    return interpreter
