"""PyTorch/XLA's replicas, as the ranks of torch.distributed, and how they find each other."""

import atexit
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
import wrapt
from torch._C._distributed_c10d import FileStore, HashStore, PrefixStore, Store
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import register_rendezvous_handler, rendezvous

Groups = Sequence[Sequence[int]] | None


@dataclass
class _Meeting:
    # The replicas' rendezvous, if `spawn` started them and not torchrun.
    file: str | None = None
    store: Store | None = None
    # The default group, while it is one that the script did not ask for.
    implicit_group: object = None


_meeting = _Meeting()


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def global_ordinal() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def local_ordinal() -> int:
    return dist.get_node_local_rank(global_ordinal())


def local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def host_index() -> int:
    return int(os.environ.get("GROUP_RANK", 0))


def is_master_ordinal(local: bool = True) -> bool:
    return (local_ordinal() if local else global_ordinal()) == 0


def become_replica(index: int, count: int, file: str) -> None:
    """Set what torchrun would, in a process that `spawn` started."""
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    _meeting.file, _meeting.store = file, None


def register_backend() -> None:
    """For `init_process_group("xla", init_method="xla://")`."""
    meetings = itertools.count()

    def gloo(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    def meet(url: str, timeout: timedelta = default_pg_timeout) -> Iterator[Any]:
        if world_size() == 1:
            return iter([(HashStore(), 0, 1)])
        if _meeting.store is None:
            _meeting.store = _open_store(timeout)
        # A later group must not find the addresses of an earlier one.
        store = PrefixStore(f"xla/{next(meetings)}", _meeting.store)
        return iter([(store, global_ordinal(), world_size())])

    dist.Backend.register_backend("xla", gloo, devices=["cpu", "kiln"])
    for scheme in ("xla", "pjrt"):
        register_rendezvous_handler(scheme, meet)
    wrapt.wrap_function_wrapper(dist, "init_process_group", _replace_implicit_group)


def _open_store(timeout: timedelta) -> Store:
    if _meeting.file is not None:
        return FileStore(_meeting.file)
    store: Store = next(rendezvous("env://", timeout=timeout))[0]
    return store


def _replace_implicit_group(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """PyTorch/XLA's collectives need no group, so a script may make its own after using them."""
    if dist.is_initialized() and dist.group.WORLD is _meeting.implicit_group:
        dist.barrier()
        leave_group()
    return original(*args, **kwargs)


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    _meeting.implicit_group = None
    _own_subgroup.cache_clear()


def members(groups: Groups) -> list[int]:
    """The replicas in this one's group, in the order in which the script lists them."""
    everyone = list(range(world_size()))
    if not groups:
        return everyone
    listed = [each for group in groups for each in group]
    if len(set(listed)) != len(listed) or not set(listed) <= set(everyone):
        raise ValueError(f"the groups {groups} must name replicas below {len(everyone)}, each once")
    for group in groups:
        if global_ordinal() in group:
            return list(group)
    raise ValueError(f"replica {global_ordinal()} is in none of the groups {groups}")


def process_group(groups: Groups = None) -> dist.ProcessGroup | None:
    """Made at the first collective, so that a script may also make it itself."""
    if not dist.is_initialized():
        dist.init_process_group(init_method="xla://")
        _meeting.implicit_group = dist.group.WORLD
        atexit.register(leave_group)
    return _own_subgroup(dist.group.WORLD, tuple(map(tuple, groups))) if groups else None


@functools.cache
def _own_subgroup(world: object, groups: tuple[tuple[int, ...], ...]) -> dist.ProcessGroup:
    own, _ = dist.new_subgroups_by_enumeration([*map(list, groups)])
    assert isinstance(own, dist.ProcessGroup), "`members` has checked the groups"
    return own
