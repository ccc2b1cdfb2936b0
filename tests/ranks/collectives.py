"""Each collective gives on the device what it gives on the CPU."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import torch_kiln
from tests.ranks.common import joined
from tests.support import assert_identical, count
from torch_kiln import metrics


def renamed(module, name, older_name):
    return getattr(module, name, None) or getattr(module, older_name)


def other():
    return 1 - dist.get_rank()


def exchange(x, y, pair):
    works = [dist.isend(x, other()), dist.irecv(y, other())]
    assert all(work.wait() for work in works)


def from_anyone(x, y, pair):
    if dist.get_rank() == 0:
        dist.send(x, 1)
    else:
        assert dist.recv(y) == 0


def with_result(collective):
    return lambda x, y, pair: y.copy_(collective(x)[: len(y)])


def on_root(value):
    return value if dist.get_rank() == 0 else None


CALLS = (
    lambda x, y, pair: dist.all_reduce(x),
    lambda x, y, pair: dist.all_reduce(x[1:3], dist.ReduceOp.MAX),
    lambda x, y, pair: dist.all_reduce(x.view(torch.complex64)),
    lambda x, y, pair: dist.broadcast(x, 1),
    lambda x, y, pair: (dist.reduce(x, 0), x.mul_(other())),
    lambda x, y, pair: dist.all_gather(list(pair), x),
    lambda x, y, pair: renamed(dist, "all_gather_single", "all_gather_into_tensor")(
        pair.view(-1), x
    ),
    lambda x, y, pair: renamed(dist, "all_gather_single", "all_gather_into_tensor")(
        pair.view(-1), pair[dist.get_rank()]
    ),
    lambda x, y, pair: dist.gather(x, on_root(list(pair)), 0),
    lambda x, y, pair: dist.scatter(x, on_root(list(pair)), 0),
    lambda x, y, pair: renamed(dist, "reduce_scatter_single", "reduce_scatter_tensor")(
        x, pair.view(-1)
    ),
    lambda x, y, pair: dist.all_to_all_single(y, x),
    lambda x, y, pair: y.copy_(dist.all_reduce(x, async_op=True).get_future().wait()[0] + 1),
    with_result(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) * 2),
    with_result(
        lambda x: renamed(functional, "all_gather_single", "all_gather_tensor")(
            x, 0, dist.group.WORLD
        ).flip(0)
    ),
    exchange,
    from_anyone,
)


def results(call, device):
    start = torch.arange(4.0, device=device) + 10 * dist.get_rank()
    tensors = [start * 2, start * 3, torch.stack([start, -start])]
    # On the device these are still pending, and must see the old values.
    before = [each + 1 for each in tensors]
    call(*tensors)
    return before + [each * 1 for each in tensors]


def check_nothing_is_copied():
    x = torch.ones(1 << 20, device="kiln")
    torch_kiln.sync()
    metrics.clear_all()
    with torch.profiler.profile(profile_memory=True) as profile:
        future = dist.all_reduce(x, async_op=True).get_future()
        (result,) = future.wait()
    assert result is x
    assert not {"TransferToDeviceTime", "TransferFromDeviceTime"} & set(metrics.metric_names())
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000
    assert x.sum().item() == 2 << 20


def check_a_dropped_input_outlives_a_cut(rank):
    """Rank 1 joins late, when rank 0 has dropped its input and used the memory again."""
    late = dist.new_group()
    if rank == 1:
        dist.barrier(late)
    x, gathered = torch.full((1 << 16,), 7.0, device="kiln"), torch.empty(2 << 16, device="kiln")
    work = dist.isend(x, 1) if rank == 0 else dist.irecv(gathered[: 1 << 16], 0)
    total = x.sum()
    del x
    gc.collect()
    total.item()
    torch.zeros(1 << 16, device="kiln").cpu()
    if rank == 0:
        dist.barrier(late)
    work.wait()
    assert rank == 0 or gathered[: 1 << 16].eq(7).all()


with joined() as rank:
    for call in CALLS:
        assert_identical(results(call, "kiln"), results(call, "cpu"))
    with torch.inference_mode():
        assert_identical(results(CALLS[0], "kiln"), results(CALLS[0], "cpu"))
    assert count("c10d::allreduce_") > 0

    sparse = torch.eye(2)[rank].to_sparse().to("kiln")
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1, 1]
    names = [None, None]
    dist.all_gather_object(names, f"rank {rank}", dist.new_group(backend="gloo"))
    assert names == ["rank 0", "rank 1"]

    with pytest.raises(RuntimeError, match="other ranks"), torch_kiln.compile(full_graph=True):
        dist.all_reduce(torch.ones(1, device="kiln"))
    with pytest.raises(IndexError):
        dist.all_reduce(torch.ones(1, device="kiln")[torch.tensor([3])])
    check_a_dropped_input_outlives_a_cut(rank)
    check_nothing_is_copied()
