"""Rows that are too short for a vector, reductions of few columns, and transposes."""

import math

import pytest
import torch
from torch.nn import functional

from tests.support import EXACT, assert_identical, check, count, integers, unfused
from torch_kiln import metrics

WIDTHS = [2, 3, 5, 7]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8]

# Of a batch of rows, a value for each row, and one for each column.
BY_LANES = {
    "sum": lambda x, row, column: (x * column).sum(-1) + row[..., 0],
    "two passes": lambda x, row, column: (x - x.amax(-1, keepdim=True)) * row,
    "position": lambda x, row, column: (x * row).max(-1),
    "truth": lambda x, row, column: ((x > row).any(-1), (x > row) & (x > column)),
    "broadcast": lambda x, row, column: x * row + column,
    "in place": lambda x, row, column: x[..., 1:, :].mul_(row[..., 1:, :]).sub_(column),
    "two reduced loops": lambda x, row, column: x.transpose(0, 1).contiguous()[:, ::2].sum((1, 2)),
    "gaps": lambda x, row, column: x.repeat(1, 1, 2)[..., ::2].amin(-1),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BY_LANES)
def test_each_lane_takes_a_row(name, dtype):
    for width in WIDTHS:
        inputs = integers(3, 701, width), integers(3, 701, 1), integers(width)
        check(BY_LANES[name], *(each.to(dtype) for each in inputs), **EXACT)
    assert count("RowLaneLaunch") > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_forces_between_bodies(dtype):
    def forces(x):
        e = x[:, None] - x[None]
        return (e / (e.square().sum(-1, keepdim=True) + 0.1) ** 1.5).sum(1)

    check(forces, torch.randn(150, 3, dtype=dtype))
    assert (count("KernelLaunch"), unfused()) == (2, {})
    assert count("RowLaneLaunch") > 0


def test_columns_of_a_batch_take_a_lane_each():
    def center(x, weight):
        return x - (x * weight).sum(1, keepdim=True), x.argmin(1)

    check(center, integers(203, 21, 3), integers(203, 21, 1), **EXACT)
    assert count("RowLaneLaunch") == count("KernelLaunch")


def test_a_special_value_stays_in_its_row():
    x = torch.randn(99, 3)
    x[0, 1], x[50, 2], x[98, 0] = math.nan, math.inf, -math.inf
    check(lambda x: (x.softmax(1), functional.layer_norm(x, [3]), x.double().sum(1)), x)
    assert count("RowLaneLaunch") > 0


def test_only_real_rows_are_checked(device):
    x, divisor = torch.arange(3003).view(1001, 3), torch.ones(1001, 1, dtype=torch.int64)
    check(torch.floor_divide, x, divisor)
    assert count("RowLaneLaunch") == 1
    divisor[-1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        (x.to(device) // divisor.to(device)).cpu()


def test_random_numbers_do_not_depend_on_the_lanes(device):
    def noise(scale):
        torch.manual_seed(1)
        return (torch.rand(1001, 3, device=device) * scale.to(device)).cpu()

    plain = noise(torch.ones(1001, 3))
    assert count("RowLaneLaunch") == 0
    assert_identical(noise(torch.ones(1001, 1)), plain)
    assert count("RowLaneLaunch") == 1


def test_long_and_short_rows_share_a_kernel():
    check(lambda x: x.softmax(1), torch.randn(500, 512))
    assert count("RowLaneLaunch") == 0
    metrics.clear_all()
    check(lambda x: x.softmax(1), torch.randn(500, 3))
    assert (count("RowLaneLaunch"), count("KernelCompile")) == (1, 0)


@pytest.mark.parametrize("sizes", [(40_003, 3), (7, 1001, 5), (3, 2, 400, 50)], ids=str)
def test_any_number_of_threads_gives_the_same_bits(sizes, device):
    def run():
        return [
            each.cpu() for each in (x.softmax(-1), x.sum(-2), x.exp().sum(sorted({0, x.dim() - 2})))
        ]

    x, threads = torch.randn(sizes).double().to(device), torch.get_num_threads()
    first = run()
    torch.set_num_threads(threads + 4)
    second = run()
    torch.set_num_threads(threads)
    assert_identical(second, first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8])
@pytest.mark.parametrize("sizes", [(50_003, 3), (5, 263, 2), (3, 2, 131, 50), (2000, 64)], ids=str)
def test_narrow_columns_are_folded_without_losing_a_row(sizes, dtype):
    def reduce(x, y):
        return x.sum(-2) + y, x.amax(-2), (x * x).sum(sorted({0, x.dim() - 2})), (x > 2).all(-2)

    check(reduce, integers(*sizes).to(dtype), integers(sizes[-1]).to(dtype), **EXACT)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(50_003, 3), (5, 263, 2), (256, 7), (131, 20)], ids=str)
def test_later_passes_over_folded_columns_see_their_own_columns_sums(sizes, dtype):
    def spread(x, weight, shift):
        centered = x * weight - x.amax(-2, keepdim=True) + shift
        return centered.sub_(centered.amin(-2, keepdim=True)), weight + centered.amax(-2)

    x = integers(*sizes) + torch.arange(sizes[-1])
    check(spread, *(each.to(dtype) for each in (x, integers(sizes[-1]), integers())), **EXACT)
    assert count("FoldedLaunch") > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_are_standardized_in_folded_columns(dtype):
    x = (torch.randn(40_001, 3) * torch.tensor([1, 5, 0.1]) + torch.arange(3)).to(dtype)
    check(lambda x: ((x - x.mean(0)) / x.std(0), x.softmax(0)), x)
    assert count("FoldedLaunch") == count("KernelLaunch")


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bool])
def test_transposes_of_any_side(dtype):
    def permute(x):
        written = x.new_zeros(x.shape[::-1])
        return x.mT.contiguous(), written.copy_(x.permute(2, 1, 0)), written.permute(2, 1, 0) * x

    for sizes in [(2, 131, 257), (3, 300, 2), (3, 3, 300), (7, 45, 5), (33, 9, 17)]:
        check(permute, torch.randint(-9, 9, sizes).to(dtype), **EXACT)


@pytest.mark.parametrize(("exponent", "launches"), [(2, 1), (1.5, 2)])
def test_a_power_for_each_row_stays_out_of_a_kernel_that_gathers(exponent, launches):
    def function(x, picks):
        return (x.index_select(0, picks).square().sum(-1) + 0.1) ** exponent

    check(function, torch.randn(50, 3), torch.randint(50, (200,)))
    assert count("KernelLaunch") == launches
