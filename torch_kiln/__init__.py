"""Kiln: a lazy device and graph compiler for PyTorch.

Importing the package changes nothing in PyTorch. `device()` registers the device.
"""

from importlib.metadata import version as _installed_version

from torch_kiln import embeddings, metrics, runtime
from torch_kiln._device import device, device_count, manual_seed, sync, wait_device_ops
from torch_kiln._explain import Explanation, explain
from torch_kiln._regions import compile, step

__version__ = _installed_version("torch_kiln")
__all__ = [
    "Explanation",
    "compile",
    "device",
    "device_count",
    "embeddings",
    "explain",
    "manual_seed",
    "metrics",
    "runtime",
    "step",
    "sync",
    "wait_device_ops",
]
