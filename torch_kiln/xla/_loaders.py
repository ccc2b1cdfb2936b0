"""Loaders that fetch batches ahead on a thread, and end a step between batches."""

import collections
import contextlib
import copy
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch

import torch_kiln
from torch_kiln.xla import _nested, _steps

_Device = torch.device | str | None
_END = object()


def _ahead(items: Iterator[Any], depth: int) -> Generator[Any, None, None]:
    """The same items and errors, of which a thread has fetched up to `depth` in advance."""
    if depth == 0:
        yield from items
        return
    # The first comes on this thread, where a DataLoader forks its workers and seeds its shuffle.
    item = next(items, _END)
    owner, pool = threading.get_ident(), ThreadPoolExecutor(1, "loader")
    try:
        coming = collections.deque(pool.submit(next, items, _END) for _ in range(depth))
        while item is not _END:
            yield item
            item = coming.popleft().result()
            coming.append(pool.submit(next, items, _END))
    finally:
        # The collector may close this on the pool's thread, which cannot wait for itself.
        pool.shutdown(wait=threading.get_ident() == owner, cancel_futures=True)


def _in_steps(batches: Generator[Any, None, None], period: int) -> Generator[Any, None, None]:
    with contextlib.closing(batches):
        for count, batch in enumerate(batches, 1):
            yield batch
            if count % period == 0:
                _steps.sync()
    if _steps.has_closures() or period > 1:
        _steps.sync()


class ParallelLoader:
    """One pass over a loader. Batches are already in RAM, so one queue and thread serve it."""

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[_Device],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: object = None,
    ) -> None:
        _nested.refuse_sharding(input_sharding)
        if len(devices) != 1:
            raise ValueError(f"a process has one device, but the loader got {len(devices)}")
        if batches_per_execution < 1 or device_prefetch_size < 0:
            raise ValueError(
                "batches_per_execution must be at least 1 and device_prefetch_size at least 0, "
                f"got {batches_per_execution} and {device_prefetch_size}"
            )
        self.batches_per_execution = batches_per_execution
        self._loader: Any = cpu_loader
        device = devices[0]
        moved = (_nested.to_device(batch, device) for batch in cpu_loader)
        self._batches = _in_steps(_ahead(moved, device_prefetch_size), batches_per_execution)

    def per_device_loader(self, device: _Device) -> "PerDeviceLoader":
        return PerDeviceLoader(self, device)

    def per_device_samples(self) -> int:
        return len(self._loader)

    def next_item(self, device: _Device) -> Any:
        return next(self._batches, None)

    def close(self) -> None:
        self._batches.close()


class PerDeviceLoader:
    def __init__(self, loader: ParallelLoader, device: _Device) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._loader._batches)

    next = __next__


class MpDeviceLoader:
    """A loader for any number of passes."""

    _OPTIONS = ("device_prefetch_size", "batches_per_execution")

    def __init__(
        self, loader: Any, device: _Device, batches_per_execution: int = 1, **kwargs: Any
    ) -> None:
        _nested.refuse_sharding(kwargs.get("input_sharding"))
        self._loader, self._device = loader, device
        options = kwargs | {"batches_per_execution": batches_per_execution}
        self._options = {name: options[name] for name in self._OPTIONS if name in options}

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> PerDeviceLoader:
        one_pass = ParallelLoader(self._loader, [self._device], **self._options)
        return one_pass.per_device_loader(self._device)


class Context:
    """What a loop of `DataParallel` keeps from one epoch to the next."""

    def __init__(self, device: _Device) -> None:
        self.device = device

    def getattr_or(self, name: str, defval: Any) -> Any:
        if getattr(self, name, None) is None:
            setattr(self, name, defval() if callable(defval) else defval)
        return getattr(self, name)


class DataParallel:
    """A copy of a model for each device of the process, and there is one."""

    def __init__(
        self, network: Any, device_ids: Sequence[_Device] | None = None, **kwargs: Any
    ) -> None:
        if device_ids is not None and len(device_ids) != 1:
            raise ValueError(f"a process has one device, but device_ids has {len(device_ids)}")
        model = copy.deepcopy(network) if isinstance(network, torch.nn.Module) else network()
        self._context, self._options = Context(torch_kiln.device()), kwargs
        self.devices, self.models = ["xla:0"], [model.to(self._context.device)]

    def __call__(
        self, loop_fn: Callable[..., Any], loader: Any, batchdim: int = 0, **kwargs: Any
    ) -> list[Any]:
        device = self._context.device
        batches = iter(MpDeviceLoader(loader, device, **self._options))
        return [loop_fn(self.models[0], batches, device, self._context, **kwargs)]
