"""Devices, random numbers and memory, and the functions of torch_xla that fit no other file.

Throughout this package, parameters keep PyTorch/XLA's names, even those that Kiln ignores.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

import torch_kiln
from torch_kiln._extension import core
from torch_kiln.xla import _replicas
from torch_kiln.xla._refusals import NO_TPUS, refuse

_Device = torch.device | str | None
_SEED_BITS = 64


def set_device_type(pjrt_device: str) -> None:
    if pjrt_device.upper() != "CPU":
        refuse(f"The device type {pjrt_device!r}", NO_TPUS)


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    set_device_type(devkind or "CPU")
    return torch_kiln.device(n)


def get_xla_supported_devices(
    max_devices: int | str | None = None, devkind: str | None = None
) -> list[str]:
    """Before PyTorch/XLA 2.9, the kind came first."""
    kind = max_devices if isinstance(max_devices, str) else devkind
    return ["xla:0"] if kind in (None, "CPU") else []


def xla_real_devices(devices: Sequence[_Device] | None = None) -> list[str]:
    return [f"CPU:{_replicas.global_ordinal()}"] * len(devices or [None])


def xla_replication_devices(local_devices: Sequence[_Device] | None = None) -> list[str]:
    return [f"CPU:{index}" for index in range(_replicas.world_size())]


def runtime_device_attributes(device: _Device) -> dict[str, object]:
    return {"name": xla_real_devices()[0]}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    return [{"name": name} for name in xla_replication_devices()]


def get_rng_state(device: _Device = None) -> int:
    """One number, as in PyTorch/XLA: the seed, with the count of draws above it."""
    generator = core.default_generator()
    return generator.get_offset() << _SEED_BITS | generator.initial_seed()


def set_rng_state(seed: int, device: _Device = None) -> None:
    generator = core.default_generator()
    generator.manual_seed(seed % 2**_SEED_BITS)
    generator.set_offset(max(seed >> _SEED_BITS, 0))


@contextlib.contextmanager
def fork_rng(device: _Device = None, enabled: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if enabled:
            stack.callback(set_rng_state, get_rng_state())
        yield


def get_memory_info(device: _Device = None) -> dict[str, int]:
    return {
        "bytes_used": torch.accelerator.memory_allocated(),
        "bytes_limit": torch.accelerator.get_memory_info()[1],
        "peak_bytes_used": torch.accelerator.max_memory_allocated(),
    }


def unlazy(tensors: Sequence[torch.Tensor], *args: object, **kwargs: object) -> None:
    """Computes the tensors, along with all else that is pending. It runs no closures."""
    torch_kiln.wait_device_ops()


def on_ready_callback(tensor: torch.Tensor, callback: Callable[[torch.Tensor], object]) -> None:
    unlazy([tensor])
    callback(tensor)


def on_ready_event(tensor: torch.Tensor) -> threading.Event:
    event = threading.Event()
    on_ready_callback(tensor, lambda _: event.set())
    return event


def checkpoint(
    function: Callable[..., Any], *args: object, use_reentrant: bool = True, **kwargs: Any
) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)


def checkpoint_module(module: torch.nn.Module) -> torch.nn.Module:
    """Changes `module` itself, so the keys of its state stay."""
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return module


def extract_compiled_graph(
    xla_model: torch.fx.GraphModule, xla_args: Sequence[Any]
) -> Callable[..., Any]:
    """PyTorch's backend "openxla" hands each graph of ATen operators to this."""
    from torch_kiln._backend.partition import compile_graph

    boxed = compile_graph(xla_model, xla_args)
    return lambda *args: boxed(list(args))
