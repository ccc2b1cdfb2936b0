"""Runs scripts that were written for PyTorch/XLA."""

import importlib.util
import os
import sys
from pathlib import Path

import torch_kiln
from torch_kiln._extension import core

__all__ = ["install"]

_FOR_CHILDREN = Path(__file__).with_name("_for_children")


def install(*, force: bool = False) -> None:
    """Make `import torch_xla` give Kiln's counterparts, and the device "xla" mean Kiln's.

    This registers the device. If a real torch_xla is installed, it raises unless `force` is set.
    """
    from torch_kiln.xla import _collectives, _device_name, _modules, _replicas

    if _modules.FINDER in sys.meta_path:
        return
    if not force and _has_real_package():
        raise RuntimeError(
            "torch_xla is installed, and Kiln does not hide it unasked: "
            "call torch_kiln.xla.install(force=True), or use `kiln run --xla`"
        )
    torch_kiln.device()
    _device_name.register()
    _replicas.register_backend()
    _collectives.register_operators()
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_xla"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _modules.FINDER)
    # A spawned process imports the script again, and inherits sys.path but no importer.
    sys.path.insert(1, str(_FOR_CHILDREN))

    if _is_set("PT_XLA_DEBUG"):
        core.raise_debug_level(2)
    if folder := os.environ.get("XLA_PERSISTENT_CACHE_PATH"):
        torch_kiln.runtime.initialize_cache(folder, _is_set("XLA_PERSISTENT_CACHE_READ_ONLY"))


def _has_real_package() -> bool:
    if "torch_xla" in sys.modules:
        return True
    spec = importlib.util.find_spec("torch_xla")
    return spec is not None and Path(spec.origin or "").parent != _FOR_CHILDREN


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")
