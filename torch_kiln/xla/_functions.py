"""The functions of torch_xla that are more than another name for one of Kiln's.

Parameters keep PyTorch/XLA's names, even those that mean nothing here.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

import torch_kiln
from torch_kiln import _regions
from torch_kiln._extension import core
from torch_kiln.xla import _replicas
from torch_kiln.xla._device_name import saves_for_cpu

_Device = torch.device | str | None
_SEED_BITS = 64


def refuse(name: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"{name} has no counterpart in Kiln, which {reason}.")


NO_TPUS = "runs on the CPU and not on TPUs or GPUs"


def set_device_type(pjrt_device: str) -> None:
    if pjrt_device.upper() != "CPU":
        refuse(f"The device type {pjrt_device!r}", NO_TPUS)


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    set_device_type(devkind or "CPU")
    return torch_kiln.device(n)


class _Closures(threading.local):
    def __init__(self) -> None:
        self.pending: list[tuple[Callable[..., object], Sequence[object]]] = []

    def run(self) -> None:
        pending, self.pending = self.pending, []
        for closure, args in pending:
            closure(*args)


_closures = _Closures()


def add_step_closure(
    closure: Callable[..., object], args: Sequence[object] = (), run_async: bool = False
) -> None:
    _closures.pending.append((closure, args))


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    torch_kiln.sync()
    _closures.run()


class _Step(_regions.Scope):
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        if kind is None:
            _closures.run()


def step() -> _Step:
    return _Step("step()", "", False, None)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: object = None,
) -> Callable[..., Any]:
    scope = _Step.at(sys._getframe(1), name, full_graph, max_different_graphs)
    return scope if f is None else scope(f)


def launch(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    fn(_replicas.local_ordinal(), *args)


def spawn(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    if nprocs not in (None, 1):
        refuse(f"spawn(nprocs={nprocs})", "has one device in each process that torchrun starts")
    launch(fn, args)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Sequence[Sequence[int]] | None = None,
    pin_layout: bool = True,
) -> object:
    _replicas.reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        sync()
    return loss


def save(
    data: object,
    file_or_path: torch.types.FileLike,
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    if master_only and not _replicas.is_master_ordinal(local=not global_master):
        return
    token = saves_for_cpu.set(True)
    try:
        torch.save(data, file_or_path)
    finally:
        saves_for_cpu.reset(token)


def get_rng_state(device: _Device = None) -> int:
    """One number, as in PyTorch/XLA: the seed, with the count of draws above it."""
    generator = core.default_generator()
    return generator.get_offset() << _SEED_BITS | generator.initial_seed()


def set_rng_state(seed: int, device: _Device = None) -> None:
    generator = core.default_generator()
    generator.manual_seed(seed % 2**_SEED_BITS)
    generator.set_offset(max(seed >> _SEED_BITS, 0))


def get_memory_info(device: _Device = None) -> dict[str, int]:
    return {
        "bytes_used": torch.accelerator.memory_allocated(),
        "bytes_limit": torch.accelerator.get_memory_info()[1],
        "peak_bytes_used": torch.accelerator.max_memory_allocated(),
    }


def master_print(*args: object, fd: Any = None, local: bool = False, flush: bool = False) -> None:  # noqa: ANN401
    if _replicas.is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def autocast(
    device: _Device,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    cache_enabled: bool = True,
) -> torch.autocast:
    return torch.autocast("kiln", dtype or torch.bfloat16, enabled, cache_enabled)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: object,
    xs: object,
    partition_fn: object = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    return torch_kiln.scan(fn, init, xs, is_fn_pure=is_fn_pure)


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: object,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> object:
    return torch_kiln.scan_layers(layers, input_data, is_layer_pure=is_layer_pure)


def extract_compiled_graph(
    xla_model: torch.fx.GraphModule, xla_args: Sequence[Any]
) -> Callable[..., Any]:
    """PyTorch's backend "openxla" hands each graph of ATen operators to this."""
    from torch_kiln._backend.partition import compile_graph

    boxed = compile_graph(xla_model, xla_args)
    return lambda *args: boxed(list(args))


class RateTracker:
    """Samples per second: since it was made, and smoothed over the calls of `rate`."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smoothing = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last_time = time.perf_counter()
        self._count = self._last_count = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._count += count

    def update(self, count: float) -> float:
        """`count` is the total so far."""
        self._count = count
        return self.rate()

    def rate(self) -> float:
        now = time.perf_counter()
        if self._count != self._last_count:
            latest = (self._count - self._last_count) / (now - self._last_time)
            earlier = latest if self._rate is None else self._rate
            self._rate = self._smoothing * earlier + (1 - self._smoothing) * latest
            self._last_time, self._last_count = now, self._count
        return self._rate or 0.0

    def global_rate(self) -> float:
        return self._count / (time.perf_counter() - self._start)


class MpDeviceLoader:
    """Moves each batch to the device, and ends a step after every `batches_per_execution`."""

    def __init__(
        self,
        loader: torch.utils.data.DataLoader[Any],
        device: _Device,
        batches_per_execution: int = 1,
        **options: object,
    ) -> None:
        if options.get("input_sharding") is not None:
            refuse("input_sharding, a part of SPMD,", "has one device")
        self._loader, self._device, self._period = loader, device, batches_per_execution

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for count, batch in enumerate(self._loader, 1):
            yield self._moved(batch)
            if count % self._period == 0:
                sync()
        if _closures.pending or self._period > 1:
            sync()

    def _moved(self, batch: object) -> object:
        # A tokenizer's batch is no pytree, but moves itself.
        def move(leaf: Any) -> object:  # noqa: ANN401
            return leaf.to(self._device) if hasattr(leaf, "to") else leaf

        return pytree.tree_map(move, batch)
