"""Kiln tensors in `torch.multiprocessing`, and so in a data loader's workers.

A storage arrives as a copy, unless `share_memory_()` has moved it to shared memory. Moving every
storage that is sent, as the CPU does, would keep all work on a batch from being deferred.
"""

import functools
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing import reductions
from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch

import torch_kiln
from torch_kiln._extension import core
from torch_kiln._frames import inline_only

inline_only(compiles_callees=True)

# The attribute of a kiln storage that holds the CPU storage of its shared memory.
_SHARED = "_kiln_shared_memory"
_Reduced = tuple[Callable[..., object], tuple[Any, ...]]
# Kiln storages in shared memory, by the identity of that CPU storage.
_placed: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()


def allow_sending() -> None:
    ForkingPickler.register(UntypedStorage, _reduce_storage)
    ForkingPickler.register(torch.device, _reduce_device)
    for kind in (Tensor, nn.Parameter):
        ForkingPickler.register(kind, _reduce_tensor)
    for name, on_device in (("share_memory_", _share), ("is_shared", _is_shared)):
        setattr(UntypedStorage, name, _extended(getattr(UntypedStorage, name), on_device))
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = _finishing_batches(fetcher.fetch)  # type: ignore[method-assign]


def _extended(
    original: Callable[..., object], on_device: Callable[[UntypedStorage], object]
) -> Callable[..., object]:
    @functools.wraps(original)
    def method(self: UntypedStorage, *args: object, **kwargs: object) -> object:
        return on_device(self) if self.device.type == "kiln" else original(self, *args, **kwargs)

    return method


def _is_shared(storage: UntypedStorage) -> bool:
    return hasattr(storage, _SHARED)


def _share(storage: UntypedStorage) -> UntypedStorage:
    if not _is_shared(storage):
        margin, size = core.shared_margin(), storage.nbytes()
        host = UntypedStorage._new_shared(size + 2 * margin)
        _bytes_of(host)[margin : margin + size].copy_(_bytes_of(storage))
        _place(storage, host)
    return storage


def _place(storage: UntypedStorage, host: UntypedStorage) -> UntypedStorage:
    core.place_in_host_memory(storage, host)
    setattr(storage, _SHARED, host)
    _placed[host._cdata] = storage
    return storage


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _reduce_storage(storage: UntypedStorage) -> _Reduced:
    if storage.device.type != "kiln":
        reduced: _Reduced = reductions.reduce_storage(storage)
        return reduced
    if _is_shared(storage):
        return _rebuild_shared, (getattr(storage, _SHARED),)
    # A process that is being started gets its descriptors later, when the copy would be gone.
    if storage.nbytes() == 0 or get_spawning_popen() is not None:
        return _rebuild_copy, (_bytes_of(storage).cpu().numpy(),)
    return _rebuild_copy, (_bytes_of(UntypedStorage._new_shared(storage.nbytes()).copy_(storage)),)


def _rebuild_copy(contents: object) -> UntypedStorage:
    return torch.as_tensor(contents, device=torch_kiln.device()).untyped_storage()


def _rebuild_shared(host: UntypedStorage) -> UntypedStorage:
    """Memory that arrives twice gets one storage, so that the device sees the aliasing."""
    storage = _placed.get(host._cdata)
    if storage is None:
        storage = _place(UntypedStorage(0, device=torch_kiln.device()), host)
    return storage


def _reduce_tensor(tensor: Tensor) -> _Reduced:
    """A worker's sample is often one row of the whole data set's storage."""
    is_sample = get_worker_info() is not None and not tensor.requires_grad
    if is_sample and tensor.device.type == "kiln" and core.is_plain(tensor):
        storage = tensor.untyped_storage()
        if 2 * tensor.nbytes < storage.nbytes() and not _is_shared(storage):
            tensor = tensor.clone()
    reduced: _Reduced = reductions.reduce_tensor(tensor)
    return reduced


def _reduce_device(device: torch.device) -> _Reduced:
    if device.type == "kiln":
        return _rebuild_device, (device.index,)
    return torch.device, (str(device),)


def _rebuild_device(index: int | None) -> torch.device:
    """A spawned process may not have registered it yet."""
    name = torch_kiln.device().type
    return torch.device(name) if index is None else torch.device(name, index)


def _finishing_batches(fetch_batch: Callable[..., object]) -> Callable[..., Any]:
    """A worker reports an error in here. One in its queue's thread would lose the batch, and the
    loader would wait for ever."""

    @functools.wraps(fetch_batch)
    def run(self: object, indices: object) -> object:
        if get_worker_info() is None:
            return fetch_batch(self, indices)
        recorded = torch_kiln.metrics.counter_value("RecordedOp")
        batch = fetch_batch(self, indices)
        # A worker that leaves the device alone need not run the work that it has inherited.
        if recorded != torch_kiln.metrics.counter_value("RecordedOp"):
            core.sync(False)
        return batch

    return run
