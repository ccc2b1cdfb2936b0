"""A pure step around DistributedDataParallel ends with one process's weights."""

import contextlib
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_kiln
from tests.ranks import common
from tests.support import assert_same, count

STEPS = 8


def train(rank=None, by_hand=False, **options):
    """Each step adds up the gradients of two batches. Without a rank, it is the reference."""
    model = wrapped = common.make_model().to("cpu" if rank is None else "kiln")
    if rank is not None and not by_hand:
        wrapped = DistributedDataParallel(model, **options)
    optimizer = common.make_optimizer(model)

    def accumulate(batch):
        (wrapped(batch) - 1).square().mean().backward()

    def update(batch):
        accumulate(batch)
        for parameter in model.parameters() if by_hand else ():
            dist.all_reduce(parameter.grad.div_(2))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    first, last = accumulate, update
    if rank is not None:
        first, last = (torch_kiln.compile(each, is_fn_pure=True) for each in (first, last))
    for step in range(STEPS):
        batches = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(step))
        if rank is not None:
            batches = batches.chunk(2, 1)[rank].to("kiln")
        # The last step exchanges gradients where none was exchanged so far.
        is_local = wrapped is not model and step < STEPS - 1
        with wrapped.no_sync() if is_local else contextlib.nullcontext():
            first(batches[0])
        last(batches[1])
    return model.state_dict()


warnings.simplefilter("ignore", torch_kiln.ReplayWarning)
with common.joined() as rank:
    expected = train()
    assert_same(train(rank), expected)
    assert_same(train(rank, bucket_cap_mb=0.0001, gradient_as_bucket_view=True), expected)
    assert_same(train(rank, find_unused_parameters=True), expected)
    before = count("ReplayedCall")
    assert_same(train(rank, by_hand=True), expected)
    # Only the function without a collective.
    assert count("ReplayedCall") - before == STEPS - 3
