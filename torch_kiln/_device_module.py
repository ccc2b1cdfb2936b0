"""`torch.kiln`: what PyTorch asks of a device's module."""

import contextlib

import torch

from torch_kiln._extension import core

_Device = torch.device | str | int | None

# Checkpointing saves the generator's state only for a module that says so.
_initialized = True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        raise ValueError(f"there is one kiln device, with index 0, and none with index {index}")


class device(contextlib.nullcontext[None]):
    """Select a device for a block. There is only one."""

    def __init__(self, device: _Device) -> None:
        super().__init__()
        set_device(device)


def synchronize(device: _Device = None) -> None:
    set_device(device)
    core.wait(False)


# The traces order all work, so every stream is the same one.
Event = torch.Event
Stream = torch.Stream
current_stream = torch.accelerator.current_stream


def stream(stream: torch.Stream | None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def manual_seed(seed: int) -> None:
    core.default_generator().manual_seed(int(seed))


manual_seed_all = manual_seed


def initial_seed() -> int:
    return core.default_generator().initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    set_device(device)
    return core.default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    set_device(device)
    core.default_generator().set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
