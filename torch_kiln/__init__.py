"""Kiln: a lazy device and graph compiler for PyTorch.

Importing the package changes nothing in PyTorch. `device()` registers the device.
"""

from importlib.metadata import version as _installed_version

from torch_kiln import containers, embeddings, metrics, runtime, xla
from torch_kiln._device import device, device_count, manual_seed, sync, wait_device_ops
from torch_kiln._explain import Explanation, explain
from torch_kiln._explain.lines import declare_foreign_folders as _declare_foreign_folders
from torch_kiln._generation import replay_generation
from torch_kiln._regions import compile, step
from torch_kiln._replay.learner import ReplayWarning
from torch_kiln._scan import scan
from torch_kiln._scan.layers import scan_layers

_declare_foreign_folders()

__version__ = _installed_version("torch_kiln")
__all__ = [
    "Explanation",
    "ReplayWarning",
    "compile",
    "containers",
    "device",
    "device_count",
    "embeddings",
    "explain",
    "manual_seed",
    "metrics",
    "replay_generation",
    "runtime",
    "scan",
    "scan_layers",
    "step",
    "sync",
    "wait_device_ops",
    "xla",
]
