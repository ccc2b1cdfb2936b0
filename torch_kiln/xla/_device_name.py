"""Makes "xla" another name of the device, wherever PyTorch takes one."""

import contextvars
import functools
from typing import Any

import torch

from torch_kiln._extension import core

# Set while kiln storages are saved as the CPU's.
saves_for_cpu = contextvars.ContextVar("saves_for_cpu", default=False)


def register() -> None:
    core.register_xla_alias()
    torch.serialization.register_package(0, _tag, _restore)
    original = torch.autocast.__init__

    @functools.wraps(original)
    def initialize(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "kiln" if device_type == "xla" else device_type, *args, **kwargs)

    torch.autocast.__init__ = initialize  # type: ignore[method-assign]


def _tag(storage: Any) -> str | None:
    return "cpu" if saves_for_cpu.get() and storage.device.type == "kiln" else None


def _restore(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != "xla":
        return None
    return torch.serialization.default_restore_location(storage, "kiln" + location[3:])
