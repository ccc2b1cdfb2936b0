"""Registers the device, and cuts its trace."""

import atexit
import functools
import threading

import torch
from torch.utils import backend_registration

from torch_kiln import (
    _arrays,
    _default_backend,
    _device_module,
    _distributed,
    _frameworks,
    _gradients,
    _module_state,
    _optimizers,
    _processes,
    _storage,
)
from torch_kiln._extension import core

_registration = threading.Lock()


def device(index: int | None = None, *, target: str | None = None) -> torch.device:
    """Return the kiln device. The first call registers it, and makes the name "kiln" work.

    That call also chooses the hardware: `target`, or else KILN_TARGET, or else "cpu".
    """
    if index not in (None, 0):
        raise ValueError(f"there is one kiln device, with index 0, and none with index {index!r}")
    with _registration:
        core.register_device(target)
        _register()
    return torch.device("kiln", 0)


@functools.cache
def _register() -> None:
    backend_registration.rename_privateuse1_backend("kiln")
    torch._register_device_module("kiln", _device_module)
    # A script usually seeds before it asks for a device.
    manual_seed(torch.initial_seed())
    _optimizers.register_hooks()
    _module_state.mark_module_state()
    _storage.patch_byteswap()
    _arrays.lend_memory()
    _gradients.accept_cpu_gradients()
    _processes.allow_sending()
    _default_backend.route_kiln_graphs()
    _distributed.register_gloo()
    _frameworks.register_glue()
    atexit.register(core.wait, True)


def device_count() -> int:
    """Return the number of kiln devices."""
    return _device_module.device_count()


def sync(wait: bool = False) -> None:
    """Cut this thread's trace. The CPU has then done the work, and with `wait` so has a GPU."""
    core.sync(bool(wait))


def wait_device_ops() -> None:
    """Cut every thread's trace, and wait for the work."""
    core.wait(False)


def manual_seed(seed: int) -> None:
    """Seed the device's generator, as `torch.manual_seed` does too."""
    _device_module.manual_seed(seed)
