"""Tells the core which files are not the user's."""

import os
import site
import sysconfig
from pathlib import Path

import torch

from torch_kiln._extension import core


def declare_foreign_folders() -> None:
    def prefixes(*folders: str | Path) -> list[bytes]:
        return [os.fsencode(folder) + b"/" for folder in folders]

    hidden = prefixes(Path(torch.__file__).parent, Path(__file__).parent.parent)
    libraries = prefixes(
        *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    )
    core.set_foreign_folders([*hidden, b"<frozen ", b"<eval_with_key>"], libraries)
