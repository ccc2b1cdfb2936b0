"""`cumsum` and `cumprod`, which must be bitwise equal to eager's."""

import math

import pytest
import torch

from tests.support import EXACT, check, count, unfused, with_gradients

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.bool]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", [torch.cumsum, torch.cumprod])
def test_along_each_dimension(function, dtype):
    for sizes in [(1003,), (2, 301), (301, 5), (37, 1, 19), (70, 30, 3), (30_000, 3)]:
        x = (torch.randn(sizes) / 4 + 1).to(dtype)
        check(lambda x: [function(x, dim) for dim in range(x.dim())], x, **EXACT)
    assert unfused() == {}


FUSED = {
    "between pointwise operators": lambda x, dim: (x * 2).cumsum(dim).abs() + x,
    "twice": lambda x, dim: x.cumsum(dim).cumsum(dim),
    "in two passes": lambda x, dim: (y := x.cumsum(dim)) - y.amax(dim, keepdim=True),
    "after a reduction": lambda x, dim: (x - x.amin(dim, keepdim=True)).cumsum(dim),
    "only reduced": lambda x, dim: x.cumsum(dim).amax(dim),
    "of one value": lambda x, dim: x.narrow(dim, 0, 1).expand_as(x).cumsum(dim),
}


@pytest.mark.parametrize("name", FUSED)
def test_it_is_one_kernel(name):
    cases = [((70_001,), 0), ((3, 100), 1), ((100, 6), 1), ((30_000, 3), 0), ((50, 9, 3), 1)]
    for sizes, dim in cases:
        before = count("KernelLaunch")
        check(lambda x, dim=dim: FUSED[name](x, dim), torch.randn(sizes), **EXACT)
        # Nothing fuses with a full reduction that makes a second pass.
        assert len(sizes) == 1 or count("KernelLaunch") == before + 1
    assert unfused() == {}


def test_a_consumer_does_not_reorder_its_steps():
    def function(x, y):
        return y.clone().mT.add_(x.cumsum(0).view(6, 7))

    check(function, torch.randn(42), torch.randn(7, 6), **EXACT)


def test_special_values():
    rows = [[-0.0, -0.0, 1], [1e308, 1e308, -1e308], [0, 1e200, 1e200], [math.inf, 0, math.nan]]
    x = torch.tensor(rows, dtype=torch.float64)
    check(lambda x: (1 / x.cumsum(1), 1 / x[:, :1].cumsum(1), x.cumprod(1)), x, **EXACT)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float64])
def test_the_input_is_converted_first(dtype):
    check(lambda x: x.cumsum(0, dtype=dtype), torch.rand(999) * 100, **EXACT)
    assert unfused() == {}


@pytest.mark.parametrize("function", [torch.cumsum, torch.cumprod])
def test_gradients(function):
    check(with_gradients(lambda x: function(x, 1)), torch.rand(5, 9, 3).requires_grad_())
