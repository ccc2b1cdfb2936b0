"""The hand-written kernels' tasks spread evenly over more threads than the machine has cores."""

import heapq

import pytest
import torch
from torch.nn import functional as F

from tests.support import assert_identical
from torch_kiln._extension import core


def busy_share(loops, threads):
    """Of the threads' time, if each takes a task when it is free and a loop waits for its last."""
    span = 0
    for sizes in loops:
        ends = [0] * threads
        for size in sizes:
            heapq.heapreplace(ends, ends[0] + size)
        span += max(ends)
    return sum(map(sum, loops)) / (span * threads)


def padded(x, weight):
    return F.conv2d(x, weight, padding=weight.shape[2] // 2)


def attend(query, key, **options):
    return F.scaled_dot_product_attention(query, key, key, enable_gqa=True, **options)


def int8(x, weight):
    return torch._int_mm(x.char(), weight.char().T)


def int4(x, weight):
    scales = weight[:, :: 32 // 2].T.reshape(-1, len(weight), 2).contiguous()
    return torch.ops.aten._weight_int4pack_mm_for_cpu(x, weight[:, ::2].byte(), 32, scales)


# The layers of MiniLM, ViT, ResNet-50 and SmolLM2, and the least share of 64 threads that each
# keeps busy. Some have too little work for more: a task is at least a tile of registers. The
# split depends on the instruction set and the size of the cache.
LAYERS = {
    "query of 8x128 tokens": (F.linear, (1024, 384), (384, 384), 0.8),
    "expansion of 8x128 tokens": (F.linear, (1024, 384), (1536, 384), 0.8),
    "expansion of 16 tokens": (F.linear, (16, 384), (1536, 384), 0.45),
    "contraction of an image": (F.linear, (197, 3072), (768, 3072), 0.7),
    "int8 expansion": (int8, (128, 768), (3072, 768), 0.75),
    "attention of 8x128 tokens": (attend, (8, 12, 128, 32), (8, 12, 128, 32), 0.75),
    "attention of an image": (attend, (1, 12, 197, 64), (1, 12, 197, 64), 0.75),
    "attention of a prompt": (
        lambda *x: attend(*x, is_causal=True),
        *((1, 9, 256, 64), (1, 3, 256, 64), 0.55),
    ),
    "attention of a token": (attend, (1, 9, 1, 64), (1, 3, 4096, 64), 0.8),
    "expansion of a token": (F.linear, (1, 576), (1536, 576), 0.75),
    "head of a token": (F.linear, (1, 576), (49152, 576), 0.8),
    "int4 expansion of a token": (int4, (1, 576), (1536, 576), 0.375),
    "stem": (lambda x, w: F.conv2d(x, w, None, 2, 3), (1, 3, 224, 224), (64, 3, 7, 7), 0.8),
    "1x1 at 56": (padded, (1, 64, 56, 56), (256, 64, 1, 1), 0.8),
    "1x1 at 7": (padded, (1, 2048, 7, 7), (512, 2048, 1, 1), 0.5),
    "3x3 at 56": (padded, (1, 64, 56, 56), (64, 64, 3, 3), 0.8),
    "3x3 at 14": (padded, (1, 256, 14, 14), (256, 256, 3, 3), 0.8),
    "3x3 at 7": (padded, (1, 512, 7, 7), (512, 512, 3, 3), 0.5),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_keeps_many_threads_busy_and_gives_the_same_bits(device, layer):
    function, *sizes, share_of_64 = LAYERS[layer]
    inputs = [(torch.rand(each) * 9 + 1).to(device) for each in sizes]
    results = []

    def run():
        results.append(function(*inputs).cpu())

    # Before the weights are packed, and after.
    for threads, least in [(8, 0.8), (64, share_of_64)] * 2:
        assert busy_share(core.count_tasks(threads, run), threads) >= least
    run()
    assert_identical(results[:-1], results[1:])
