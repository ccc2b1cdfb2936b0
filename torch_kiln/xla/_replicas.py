"""PyTorch/XLA's replicas, as the ranks of torch.distributed. `torchrun` starts them."""

import atexit
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore, Store
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import register_rendezvous_handler
from torch.distributed.rendezvous import rendezvous as meet_at

_Value = TypeVar("_Value")
_Groups = Sequence[Sequence[int]] | None

REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "mul": dist.ReduceOp.PRODUCT,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def global_ordinal() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def local_ordinal() -> int:
    return dist.get_node_local_rank(global_ordinal())


def is_master_ordinal(local: bool = True) -> bool:
    return (local_ordinal() if local else global_ordinal()) == 0


def register_backend() -> None:
    """For `init_process_group("xla", init_method="xla://")`."""

    def gloo(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    def meet(url: str, timeout: timedelta = default_pg_timeout) -> Iterator[Any]:
        if world_size() == 1:
            return iter([(HashStore(), 0, 1)])
        return iter([next(meet_at("env://", timeout=timeout))])

    dist.Backend.register_backend("xla", gloo, devices=["cpu", "kiln"])
    register_rendezvous_handler("xla", meet)


def _group(groups: _Groups = None) -> dist.ProcessGroup | None:
    """Made at the first collective, so that a script may also make it itself."""
    if not dist.is_initialized():
        dist.init_process_group()
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return _own_subgroup(dist.group.WORLD, tuple(map(tuple, groups))) if groups else None


@functools.cache
def _own_subgroup(world: object, groups: tuple[tuple[int, ...], ...]) -> dist.ProcessGroup:
    own, _ = dist.new_subgroups_by_enumeration([*map(list, groups)])
    if not isinstance(own, dist.ProcessGroup):
        raise ValueError(f"replica {global_ordinal()} is in none of the groups {groups}")
    return own


def all_reduce(
    reduce_type: str,
    inputs: Tensor | list[Tensor],
    scale: float = 1.0,
    groups: _Groups = None,
    pin_layout: bool = True,
) -> Tensor | list[Tensor]:
    """A tensor gives a new one, and a list is reduced in place."""
    if reduce_type not in REDUCTIONS:
        raise ValueError(f"expected one of {', '.join(REDUCTIONS)}, got {reduce_type!r}")
    if isinstance(inputs, Tensor):
        result: Tensor = _AllReduce.apply(inputs, reduce_type, scale, groups)
        return result
    with torch.no_grad():
        _reduce_in_place(inputs, reduce_type, scale, groups)
    return inputs


def _reduce_in_place(tensors: list[Tensor], kind: str, scale: float, groups: _Groups) -> None:
    if world_size() > 1:
        group = _group(groups)
        works = [dist.all_reduce(each, REDUCTIONS[kind], group, async_op=True) for each in tensors]
        for work in filter(None, works):
            work.wait()
    for each in tensors if scale != 1 else ():
        each.copy_(each * scale)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, scale: float, groups: _Groups) -> Tensor:
        ctx.arguments = (kind, scale, groups)
        result = tensor.clone(memory_format=torch.contiguous_format)
        _reduce_in_place([result], *ctx.arguments)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if (kind := ctx.arguments[0]) != "sum":
            raise NotImplementedError(f"all_reduce has a gradient for 'sum', and not for {kind!r}")
        return _AllReduce.apply(gradients[0], *ctx.arguments), None, None, None


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: _Groups = None, pin_layout: bool = True
) -> None:
    if world_size() > 1:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        gradients = [each.grad for each in parameters if each.grad is not None]
        all_reduce("sum", gradients, 1 / world_size(), groups)


def broadcast_master_param(model: torch.nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()) if world_size() > 1 else ():
        dist.broadcast(tensor.detach(), 0, _group())


def _from_each(value: _Value) -> list[_Value]:
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value, _group())
    return values


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    if replicas and len(replicas) != world_size():
        raise ValueError("every replica has to take part in a rendezvous")
    return _from_each(payload)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    return reduce_fn(_from_each(data))
