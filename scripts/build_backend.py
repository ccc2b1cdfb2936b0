"""scikit-build-core's build backend, except that it asks for PyTorch only if none is installed.

The extension works only with the minor release that it was compiled against. A plain build
requirement would compile against the newest release instead of the user's.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, list[str] | str] | None


def _missing_torch() -> list[str]:
    # pip hides the environment's packages from a build through variables, which -E ignores.
    probe = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    if subprocess.run([sys.executable, "-E", "-c", probe], check=False).returncode == 0:
        return []
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    return [each for each in project["dependencies"] if each.startswith("torch>=")]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _missing_torch()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _missing_torch()
