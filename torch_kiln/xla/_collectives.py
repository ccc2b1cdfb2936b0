"""The collectives of `xla_model`, over torch.distributed.

A gradient is that of the sum of all replicas' losses.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_kiln.xla import _nested, _steps
from torch_kiln.xla._replicas import Groups, global_ordinal, members, process_group, world_size

_Value = TypeVar("_Value")
_Tensors = Tensor | list[Tensor]

REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "mul": dist.ReduceOp.PRODUCT,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


def register_operators() -> None:
    """The collectives that return a tensor rest on two operators, which torch.compile can trace.

    A schema has no nested lists, so `ranks` has all groups in a row, and `sizes` their lengths.
    """
    schema = "(Tensor value, str kind, int[] ranks, int[] sizes) -> Tensor"
    for name, kernel, fake, backward in (
        ("kiln_xla::reduce", _reduce, _fake_reduce, _reduce_backward),
        ("kiln_xla::stack", _stack, _fake_stack, _stack_backward),
    ):
        torch.library.define(name, schema)
        torch.library.impl(name, "CompositeExplicitAutograd", kernel)
        torch.library.register_fake(name, fake)
        torch.library.register_autograd(name, backward, setup_context=_keep_arguments)


def _flat(groups: Groups) -> tuple[list[int], list[int]]:
    return [each for group in groups or () for each in group], [len(each) for each in groups or ()]


def _nested_groups(ranks: list[int], sizes: list[int]) -> Groups:
    rest = iter(ranks)
    return [list(itertools.islice(rest, size)) for size in sizes]


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.kind, ctx.groups = inputs[1], _nested_groups(*inputs[2:])


def _reduce(value: Tensor, kind: str, ranks: list[int], sizes: list[int]) -> Tensor:
    result = value.clone(memory_format=torch.contiguous_format)
    _reduce_in_place([result], kind, _nested_groups(ranks, sizes))
    return result


def _fake_reduce(value: Tensor, kind: str, ranks: list[int], sizes: list[int]) -> Tensor:
    return value.new_empty(value.shape)


def _reduce_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.kind != "sum":
        raise NotImplementedError(f"all_reduce has a gradient for 'sum', and not for {ctx.kind!r}")
    return reduced("sum", gradient, ctx.groups), None, None, None


def _stack(value: Tensor, kind: str, ranks: list[int], sizes: list[int]) -> Tensor:
    order = members(groups := _nested_groups(ranks, sizes))
    parts = {rank: value.new_empty(value.shape) for rank in sorted(order)}
    if world_size() > 1:
        dist.all_gather(list(parts.values()), value.contiguous(), process_group(groups))
    return torch.stack([value if rank == global_ordinal() else parts[rank] for rank in order])


def _fake_stack(value: Tensor, kind: str, ranks: list[int], sizes: list[int]) -> Tensor:
    return value.new_empty((len(members(_nested_groups(ranks, sizes))), *value.shape))


def _stack_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return reduced("sum", gradient, ctx.groups)[_position(ctx.groups)], None, None, None


def _position(groups: Groups) -> int:
    return members(groups).index(global_ordinal())


def _reduce_in_place(tensors: Sequence[Tensor], kind: str, groups: Groups) -> None:
    if kind not in REDUCTIONS:
        raise ValueError(f"expected one of {', '.join(REDUCTIONS)}, got {kind!r}")
    if world_size() == 1:
        return
    members(groups)
    group = process_group(groups)
    # Gloo takes a tensor's elements to be adjacent, and a tensor may be listed twice.
    dense = {each: each if each.is_sparse else each.contiguous() for each in tensors}
    works = [dist.all_reduce(each, REDUCTIONS[kind], group, True) for each in dense.values()]
    for work in filter(None, works):
        work.wait()
    for tensor, result in dense.items():
        if result is not tensor:
            tensor.copy_(result)


def reduced(kind: str, value: Tensor, groups: Groups = None) -> Tensor:
    result: Tensor = torch.ops.kiln_xla.reduce(value, kind, *_flat(groups))
    return result


def _scaled(value: Tensor, scale: float) -> Tensor:
    return value if scale == 1 else (value * scale).to(value.dtype)


def all_reduce(
    reduce_type: str,
    inputs: _Tensors,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> _Tensors:
    """A tensor gives a new one, and a list is reduced in place."""
    if isinstance(inputs, Tensor):
        return _scaled(reduced(reduce_type, inputs, groups), scale)
    tensors = list(dict.fromkeys(inputs))
    with torch.no_grad():
        _reduce_in_place(tensors, reduce_type, groups)
        for each in tensors if scale != 1 else ():
            each.copy_(each * scale)
    return inputs


def _for_each(function: Callable[[Tensor], Tensor], inputs: _Tensors, output: Any) -> Any:
    """Gives a tensor for a tensor and a list for a list, in `output` if there is one."""
    if isinstance(inputs, Tensor):
        return _for_each(function, [inputs], None if output is None else [output])[0]
    if output is not None and len(output) != len(inputs):
        raise ValueError(f"there are {len(inputs)} inputs but {len(output)} outputs")
    results = [function(each) for each in inputs]
    if output is None:
        return results
    for target, result in zip(output, results, strict=True):
        if target.shape == result.shape:
            target.detach().copy_(result.detach())
        else:
            # As in PyTorch/XLA, an output takes the result's shape.
            target.data = result.detach().to(target)
    return output


def all_gather(
    value: _Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    def gather(tensor: Tensor) -> Tensor:
        parts = torch.ops.kiln_xla.stack(torch.atleast_1d(tensor), "", *_flat(groups))
        return torch.cat(parts.unbind(), dim)

    return _for_each(gather, value, output)


def all_gather_bucketized(
    input_list: list[Tensor],
    dim: int = 0,
    groups: Groups = None,
    output: list[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: int = 160,
) -> Any:
    return all_gather(input_list, dim, groups, output)


def _split(value: Tensor, dim: int, count: int, groups: Groups) -> tuple[Tensor, ...]:
    if count != (size := len(members(groups))):
        raise ValueError(f"expected {size} parts, one for each replica of the group, got {count}")
    if value.size(dim) % count:
        raise ValueError(f"cannot split a size of {value.size(dim)} into {count} equal parts")
    return value.tensor_split(count, dim)


def reduce_scatter(
    reduce_type: str,
    input: _Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    def scatter(tensor: Tensor) -> Tensor:
        shards = _split(reduced(reduce_type, tensor, groups), scatter_dim, shard_count, groups)
        # A view would keep the other shards alive.
        return _scaled(shards[_position(groups)].clone(), scale)

    return _for_each(scatter, input, output)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: _Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: int = 160,
) -> Any:
    return reduce_scatter(reduce_type, input_list, scale, scatter_dim, shard_count, groups, output)


class _Exchange(torch.autograd.Function):
    """Sends row i to `targets[i]`, and fills it from `sources[i]`. None sends or gets nothing."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, targets: list[Any], sources: list[Any]) -> Tensor:
        ctx.reverse = (sources, targets)
        own, rows = global_ordinal(), rows.contiguous()
        group = process_group() if world_size() > 1 else None
        sent = [each.clone() for each in rows]
        received = [torch.zeros_like(each) for each in rows]
        works = []
        for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
            if target not in (None, own):
                works.append(dist.isend(sent[index], target, group))
            if source == own:
                received[index] = sent[targets.index(own)]
            elif source is not None:
                works.append(dist.irecv(received[index], source, group))
        for work in filter(None, works):
            work.wait()
        return torch.stack(received)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradients[0], *ctx.reverse), None, None


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    rows = torch.stack(_split(value, split_dimension, split_count, groups))
    peers = members(groups)
    return torch.cat(_Exchange.apply(rows, peers, peers).unbind(), concat_dimension)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """A replica that is no pair's target gets zeros."""
    targets = {source: target for source, target in pairs}  # noqa: C416
    sources = {target: source for source, target in targets.items()}
    if len(sources) != len(pairs) or not {*sources, *targets} <= set(range(world_size())):
        raise ValueError(
            f"the pairs {pairs} must name replicas below {world_size()}, "
            "each at most once as a source and once as a target"
        )
    own = global_ordinal()
    result: Tensor = _Exchange.apply(value[None], [targets.get(own)], [sources.get(own)])
    return result.squeeze(0)


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Groups that lack the root keep their values."""
    if root_ordinal not in range(world_size()):
        raise ValueError(f"the root must be a replica below {world_size()}, got {root_ordinal!r}")
    if world_size() == 1:
        return
    peers, group = members(groups), process_group(groups)
    for tensor in tensors if root_ordinal in peers else ():
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, root_ordinal, group)
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [each.grad for each in parameters if each.grad is not None]


def all_reduce_bucketized_gradients(
    gradients: list[Tensor], scale: float, groups: Groups, pin_layout: bool, bucket_cap_mb: int = 0
) -> None:
    all_reduce("sum", gradients, scale, groups)


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    if world_size() > 1:
        all_reduce("sum", _fetch_gradients(optimizer), 1 / world_size(), groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> object:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        _steps.sync()
    return loss


def _from_each(value: _Value) -> list[_Value]:
    # What a closure saves has to be there when the other replicas go on.
    if _steps.has_closures():
        _steps.sync()
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, process_group())
    return values


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    if replicas and len(replicas) != world_size():
        raise ValueError("every replica has to take part in a rendezvous")
    return _from_each(payload)


def xla_rendezvous(
    payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
) -> list[bytes]:
    return rendezvous(tag or "", payload, ordinals or ())


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    return reduce_fn(_from_each(_nested.to_cpu(data)))


def do_on_ordinals(
    target: Callable[..., _Value], data: Sequence[Any] = (), ordinals: Collection[int] | int = (0,)
) -> _Value | None:
    chosen = [ordinals] if isinstance(ordinals, int) else ordinals
    result = target(*_nested.to_cpu(data)) if global_ordinal() in chosen else None
    rendezvous("do_on_ordinals")
    return result
