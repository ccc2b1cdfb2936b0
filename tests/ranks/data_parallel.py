"""DistributedDataParallel ends with one process's weights."""

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from tests.ranks import common
from tests.support import assert_same, count


def with_unused_weight():
    model = common.make_model()
    model.unused = nn.Parameter(torch.ones(3))
    return model


def check(rank, make_model=common.make_model, hook=None, **options):
    model = make_model().to("kiln")
    with torch.no_grad():
        model[0].weight += rank  # Rank 0's weights must win.
    wrapped = DistributedDataParallel(model, **options)
    if hook:
        wrapped.register_comm_hook(None, hook)
    optimizer, peek = common.make_optimizer(model), common.cut_on_one_rank(rank)
    common.train(wrapped, optimizer, rank, range(common.STEPS - 1), peek)
    compiled = count("KernelCompile") + count("PersistentCacheHit")
    common.train(wrapped, optimizer, rank, [common.STEPS - 1], peek)
    assert count("KernelCompile") + count("PersistentCacheHit") == compiled
    assert_same(model.state_dict(), common.weights_of_one_process(make_model))


with common.joined() as rank:
    check(rank)
    check(rank, device_ids=[0], bucket_cap_mb=0.0001, gradient_as_bucket_view=True)
    check(rank, with_unused_weight, find_unused_parameters=True)
    check(rank, hook=allreduce_hook)
