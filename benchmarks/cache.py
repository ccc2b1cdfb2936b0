"""Keeps exported and converted models, and peers' figures that no load affects, between runs."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

VARIABLE = "KILN_BENCH_CACHE"
DEFAULT = "~/.cache/torch_kiln_bench"


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """Calls `write` with a path, unless an earlier call has made the file."""
    versions = f"torch-{torch.__version__}-transformers-{transformers.__version__}"
    path = Path(os.environ.get(VARIABLE) or DEFAULT, versions, name).expanduser()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted run must not leave half a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder, name))
            Path(folder, name).replace(path)
    return path
