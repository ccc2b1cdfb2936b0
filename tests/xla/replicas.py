"""Two spawned replicas, and four forked ones that each compute what all should get."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
from torch import nn
from torch.testing import assert_close
from torch_xla import compile, launch, sync
from torch_xla import runtime as xr

COUNT = 4
GROUPS = [[2, 0], [3, 1]]


def compare(index, collective, reference, **options):
    """`reference` maps all replicas' inputs to one replica's result."""
    torch.manual_seed(0)
    inputs = torch.randn(COUNT, 8, 4).mT.requires_grad_()
    results = [reference(inputs.unbind(), each) for each in range(COUNT)]
    seeds = [torch.randn_like(each) for each in results]
    sum((result * seed).sum() for result, seed in zip(results, seeds, strict=True)).backward()
    x = inputs[index].detach().to("xla").requires_grad_()
    actual = collective(x)
    actual.backward(seeds[index].to("xla"))
    assert_close((actual.cpu(), x.grad.cpu()), (results[index], inputs.grad[index]), **options)


def check_collectives(index, groups):
    def peers(own):
        return next(each for each in groups or [range(COUNT)] if own in each)

    def share(value, dim, own):
        return value.chunk(size, dim)[peers(own).index(own)]

    size = len(peers(index))
    compare(
        index,
        lambda x: xm.all_gather(x, -1, groups),
        lambda xs, own: torch.cat([xs[each] for each in peers(own)], -1),
    )
    compare(
        index,
        lambda x: xm.reduce_scatter("sum", x, 0.5, 1, size, groups),
        lambda xs, own: share(sum(xs[each] for each in peers(own)), 1, own) * 0.5,
    )
    compare(
        index,
        lambda x: xm.all_to_all(x, 1, 0, size, groups),
        lambda xs, own: torch.cat([share(xs[each], 1, own) for each in peers(own)]),
    )


def check_permute_and_writes(index):
    sources = {1: 0, 2: 1, 3: 3}
    compare(
        index,
        lambda x: xm.collective_permute(x, [[source, own] for own, source in sources.items()]),
        lambda xs, own: xs[sources[own]] if own in sources else xs[0] * 0,
    )
    x = torch.full((2, 3), index + 1, device="xla")
    xm.all_reduce("sum", [column := x[:, 0], column])
    xm.collective_broadcast([x[:, 1]], 2)
    assert x.tolist() == [[10, 3, index + 1]] * 2
    outputs = [torch.empty(COUNT, device="xla", dtype=torch.bfloat16)]
    xm.all_gather_bucketized([x[0, 2].bfloat16()], output=outputs)
    assert outputs[0].tolist() == [1, 2, 3, 4]
    assert xm.reduce_scatter("max", outputs[0], 1, 0, COUNT, output=outputs[0]) is outputs[0]
    assert outputs[0].tolist() == [index + 1]
    (shard,) = xm.reduce_scatter_bucketized("sum", [torch.arange(4.0).to("xla")], 1, 0, COUNT)
    xm.all_reduce_bucketized_gradients([shard], 0.5, None, True)
    assert (shard.item(), xf.AllReduceSumLayer.apply(shard).item()) == (12, 48)
    flags = torch.tensor([True, index == 0, False], device="xla")
    assert [xm.all_reduce(kind, flags).sum().item() for kind in ("and", "or")] == [1, 2]
    gathered = xm.mesh_reduce("tag", x[0, 2], torch.stack)
    assert (gathered.is_cpu, gathered.tolist()) == (True, [1, 2, 3, 4])
    assert xm.do_on_ordinals(lambda x: x.is_cpu, (x,), (1,)) == (True if index == 1 else None)
    for call, words in (
        (lambda: xm.all_gather(x, groups=[[0, 1], [1, 2, 3]]), "each once"),
        (lambda: xm.all_to_all(x, 0, 0, COUNT), "equal parts"),
        (lambda: xm.all_to_all(x, 0, 0, 2), "one for each replica"),
        (lambda: xm.collective_permute(x, [[0, 1], [2, 1]]), "at most once"),
        (lambda: xm.all_gather([x, x], output=[x]), "2 inputs but 1 outputs"),
        (lambda: xmp.spawn(print, nprocs=2), "already one of 4"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


def check_layers(index):
    def normalized(xs, own):
        # Replicas with batches of different sizes.
        rows = torch.cat([x[: each + 1] for each, x in enumerate(xs)])
        return nn.BatchNorm1d(8)(rows).split([1, 2, 3, 4])[own]

    norm = xf.SyncBatchNorm(8).to("xla")
    compare(index, lambda x: norm(x[: index + 1]), normalized)
    w, x = torch.randn(3, 8), torch.randn(COUNT, 8, 4)
    product = xf.distributed_mm(w.chunk(COUNT, 1)[index].to("xla"), x[index].to("xla"), split=2)
    assert_close(product.cpu(), w @ x[index])
    for kind, reference in (("sum", torch.sum), ("mul", torch.prod), ("max", torch.max)):
        everyone = torch.arange(1.0, COUNT + 1).requires_grad_()
        own = everyone[index].detach().to("xla").requires_grad_()
        xf.all_reduce(kind, own, 2).backward()
        xf.all_gather(own[None]).square().sum().backward()
        (2 * reference(everyone) + everyone.square().sum()).backward()
        assert own.grad.item() == everyone.grad[index]


@compile(full_graph=True)
def train(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()


def check_training(index):
    model = xmp.MpModelWrapper(nn.Linear(1, 1, bias=False)).to("xla")
    nn.init.zeros_(model.weight)
    # The collectives above made a group, which gives way to the script's.
    dist.init_process_group("xla", init_method="xla://")
    optimizer = torch.optim.SGD(model.parameters(), 1)
    x = torch.full((1,), index * 2.0, device="xla")
    train(nn.parallel.DistributedDataParallel(model), optimizer, x)
    assert model.weight.item() == -3
    both = torch.compile(
        lambda x: xm.all_gather(xm.all_reduce("sum", x) + x), backend="openxla", fullgraph=True
    )
    assert both(x).tolist() == [12, 14, 16, 18]


def main(index, executor):
    assert (xr.global_ordinal(), xr.world_size(), xr.local_device_count()) == (index, COUNT, COUNT)
    for groups in (None, GROUPS):
        check_collectives(index, groups)
    check_permute_and_writes(index)
    check_layers(index)
    check_training(index)
    xm.add_step_closure(executor.run, (lambda: print("passed", flush=True),), run_async=True)
    sync()


def add_up(index, parent):
    assert os.getppid() == parent
    total = xm.all_reduce("sum", torch.tensor(index + 1, device="xla"))
    xm.master_print(total.item(), "from", xr.world_size(), flush=True)


def fail(index, error):
    if index == 1:
        raise error
    # Only the parent's signal ends this replica.
    signal.pause()


if __name__ == "__main__":
    launch(add_up, (os.getpid(),))
    # The forked replicas then need not import the compiler, each by itself.
    with torch.no_grad():
        torch.compile(lambda x: x + 1, backend="openxla")(torch.ones(1))
    xmp.spawn(main, (xmp.MpSerialExecutor(),), COUNT, start_method="fork")
    with pytest.raises(Exception, match="KeyError: 'the cause'"):
        xmp.spawn(fail, (KeyError("the cause"),), 2, start_method="fork")
    with pytest.raises(SystemExit, match="21"):
        xmp.spawn(fail, (SystemExit(21),), 2, start_method="fork")
    dist.init_process_group("xla", init_method="xla://")
    with pytest.raises(RuntimeError, match="inherit this process group"):
        xmp.spawn(main, nprocs=2, start_method="fork")
    dist.destroy_process_group()
