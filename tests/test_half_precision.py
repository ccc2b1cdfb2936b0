"""Matmuls, convolutions and attention in bfloat16 and float16, and casts folded into matmuls.

Sums of small integers are exact in float32, so the result is eager's float32 one, rounded once.
"""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import torch_kiln
from tests.support import (
    EXACT,
    assert_same,
    check,
    count,
    integers,
    leaves,
    on,
    peak_bytes,
    unfused,
    with_gradients,
)
from tests.test_handwritten_kernels import CONVOLUTIONS, GROUPED, LAYOUTS, MATMUL_SIZES

HALF_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
# Its pairs of elements straddle words.
ODD_LAYOUTS = LAYOUTS | {
    "offset": lambda rows, columns: (integers(rows, columns + 2), lambda x: x[:, 1:-1])
}


def cast(tree, dtype):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to(dtype).requires_grad_(x.requires_grad), tree
    )


def check_rounded(function, dtype, *inputs, **tolerances):
    inputs = cast(inputs, dtype)
    expected = cast(function(*cast(inputs, torch.float32)), dtype)
    assert_same(function(*on(torch_kiln.device(), inputs)), expected, **(tolerances or EXACT))
    assert not unfused()


@HALF_DTYPES
@pytest.mark.parametrize(("rows", "k", "columns"), [*MATMUL_SIZES[:-1], (50, 2101, 140)])
def test_matmuls_in_every_layout(dtype, rows, k, columns):
    def linear(left, right, bias):
        return torch.addmm(bias, view_left(left), view_right(right), beta=2, alpha=3).relu()

    for make_left, make_right in itertools.product(ODD_LAYOUTS.values(), repeat=2):
        left, view_left = make_left(rows, k)
        right, view_right = make_right(k, columns)
        check_rounded(linear, dtype, left, right, integers(columns))


@HALF_DTYPES
@pytest.mark.parametrize("sizes", [(5, 2, 21, 30), (3, 21, 9, 70), (3, 7, 34, 33), (2, 70, 30, 1)])
def test_batched_matmuls(dtype, sizes):
    batch, rows, k, columns = sizes
    inputs = leaves(integers(batch, rows, k), integers(batch, columns, k))
    check_rounded(with_gradients(lambda a, b: a @ b.mT), dtype, *inputs)


@HALF_DTYPES
@pytest.mark.parametrize("rows", [1, 20])
def test_every_value_passes_through_a_matmul(dtype, rows):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # The CPU's bfloat16 instructions treat denormals as zero, in eager too.
    values = values[~(values.float().abs() < torch.finfo(torch.float32).tiny)]
    check_rounded(torch.mm, dtype, torch.ones(rows, 1), values[None])


@HALF_DTYPES
@pytest.mark.parametrize(
    ("channels", "filters", "side", "taps", "settings"),
    [*CONVOLUTIONS, *GROUPED, (37, 37, 9, 3, {"groups": 37, "stride": 2})],
)
def test_convolutions_and_their_gradients(dtype, channels, filters, side, taps, settings):
    taps, groups = nn.modules.utils._pair(taps), settings.get("groups", 1)
    formats = (torch.contiguous_format, torch.channels_last)
    convolve = with_gradients(lambda *x: F.conv2d(*x, **settings))
    for batch, layout in enumerate(itertools.product(formats, repeat=2), start=1):
        image = integers(batch, channels, side, side + 2).to(memory_format=layout[0])
        weight = integers(filters, channels // groups, *taps).to(memory_format=layout[1])
        check_rounded(convolve, dtype, *leaves(image, weight, integers(filters)))
    check_rounded(
        lambda x, w: F.conv2d(x[:, :, ::2, 1:], w, padding=4, groups=groups), dtype, image, weight
    )


@HALF_DTYPES
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (3, 7), (50, 50), (30, 131)])
@pytest.mark.parametrize("masking", ["none", "causal", "bias"])
def test_attention_is_float32s_rounded(dtype, queries, keys, masking):
    def attend(query, key, value, bias):
        return F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key,
            value,
            bias if masking == "bias" else None,
            is_causal=masking == "causal",
            enable_gqa=True,
        )

    inputs = leaves(torch.randn(2, queries, 6, 24), *torch.randn(2, 2, 2, keys, 24).unbind())
    inputs.append(torch.randn(2, 1, queries, keys))
    epsilon = torch.finfo(dtype).eps
    check_rounded(attend, dtype, *inputs, rtol=epsilon, atol=1e-6)
    # The gradients start from the rounded output, as eager's do.
    check_rounded(with_gradients(attend), dtype, *inputs, rtol=epsilon, atol=2 * epsilon)


@HALF_DTYPES
def test_attention_with_dropout_is_float32s_rounded(dtype, device):
    def run(inputs):
        torch.manual_seed(0)
        attend = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.3))
        return on("cpu", attend(*on(device, inputs)))

    inputs = cast(leaves(*torch.randn(3, 2, 3, 40, 16).unbind()), dtype)
    epsilon = torch.finfo(dtype).eps
    expected = cast(run(cast(inputs, torch.float32)), dtype)
    assert_same(run(inputs), expected, rtol=epsilon, atol=2 * epsilon)
    assert not unfused()


CASTS = [
    *itertools.product([torch.int8, torch.uint8], [torch.float32, torch.bfloat16, torch.float16]),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float32),
    (torch.float32, torch.bfloat16),
]


@pytest.mark.parametrize(("stored", "dtype"), CASTS, ids=str)
@pytest.mark.parametrize("rows", [1, 3, 9, 70])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_matmul_casts_its_weight_as_it_reads(device, stored, dtype, rows, is_transposed):
    # Odd numbers from 257 on are ties in bfloat16.
    weight = torch.randint(-500, 500, (301, 301)).to(stored)
    x = integers(rows, 301).to(dtype)
    view = torch.t if is_transposed else torch.Tensor.detach
    expected = (x.float() @ view(weight).to(dtype).float()).to(dtype)
    x, weight = on(device, (x, weight))
    results = []
    peak = peak_bytes(lambda: results.append(x @ view(weight).to(dtype)))
    assert_same(results[0], expected, **EXACT)
    assert count("KernelLaunch") == 1
    assert peak < 1.2 * expected.nbytes + 256


@pytest.mark.parametrize(
    "program",
    [
        lambda x, w, real: (w.neg_(), x @ real),
        lambda x, w, real: (x @ real, w.neg_(), x @ real),
        lambda x, w, real: (x @ real, w.neg_()),
        lambda x, w, real: (real[0].zero_(), x @ real)[1],
        lambda x, w, real: (x @ real, real.sum()),
        lambda x, w, real: x[:, 1:] @ real[1:],
        lambda x, w, real: x @ real.view(20, 30).T,
        lambda x, w, real: x @ w[:, ::2].float(),
        lambda x, w, real: torch.addmm(real, real, real[:20]),
        lambda x, w, real: x @ (w + 1).float(),
    ],
)
def test_what_happens_between_a_cast_and_its_matmul(program):
    check(lambda x, w: program(x, w, w.float()), integers(5, 30), integers(30, 20).char(), **EXACT)


def test_work_after_a_failure_still_casts_its_weight(device):
    x, weight = on(device, inputs := (integers(5, 30), integers(30, 30).char()))
    real = weight.float()
    before = x @ real
    bad = before.flatten()[torch.tensor([10**6], device=device)]
    after = before @ real
    del real
    with pytest.raises(IndexError):
        bad.cpu()
    assert_same(after, inputs[0] @ inputs[1].float() @ inputs[1].float(), **EXACT)


def test_autocast_does_not_cast_the_weights_again_for_each_call(device):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64, 600))
    for parameter in model.parameters():
        parameter.data = integers(*parameter.shape) * (1 + 2**-10)
    x = integers(2, 64, 3, 3)
    with torch.autocast("cpu"), torch.no_grad():
        expected = model(x)
    model, x, results = model.to(device), x.to(device), []

    def forward():
        with torch.autocast("kiln"), torch.no_grad():
            results.append(model(x))

    peaks = [peak_bytes(forward) for _ in range(5)]
    assert peaks[-1] < model[2].weight.nbytes / 4
    assert_same(results, [expected] * 5, **EXACT)
