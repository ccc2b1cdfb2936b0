"""Registers the device, and cuts its trace."""

import atexit
import threading

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_kiln import _device_module
from torch_kiln._extension import core
from torch_kiln._optimizers import sync_after_step

_registration = threading.Lock()
_is_registered = False


def device(index: int | None = None) -> torch.device:
    """Return the kiln device. The first call registers it, and makes the name "kiln" work."""
    if index not in (None, 0):
        raise ValueError(f"there is one kiln device, with index 0, and none with index {index!r}")
    global _is_registered  # noqa: PLW0603
    with _registration:
        if not _is_registered:
            _register()
            _is_registered = True
    return torch.device("kiln", 0)


def _register() -> None:
    core.register_device()
    torch.utils.rename_privateuse1_backend("kiln")
    torch._register_device_module("kiln", _device_module)
    # A script usually seeds before it asks for a device.
    manual_seed(torch.initial_seed())
    # Recording is faster on the caller's thread, and a cut there uses the caller's thread pool.
    torch.autograd.set_multithreading_enabled(False)
    register_optimizer_step_post_hook(sync_after_step)
    atexit.register(wait_device_ops)


def device_count() -> int:
    """Return the number of kiln devices."""
    return _device_module.device_count()


def sync(wait: bool = False) -> None:  # noqa: ARG001
    """Run all that has been recorded. On the CPU it has finished on return, whatever `wait` is."""
    core.sync(True)


def wait_device_ops() -> None:
    """Return when all that has been recorded has finished."""
    core.sync(False)


def manual_seed(seed: int) -> None:
    """Seed the device's generator, as `torch.manual_seed` does too."""
    _device_module.manual_seed(seed)
