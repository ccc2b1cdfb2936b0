"""Arguments that change how an operator rounds, or that it rejects."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from tests.support import assert_same, check, count, on, unfused

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("name", ["mean", "sum", "prod", "nansum", "nanmean", "softmax"])
@pytest.mark.parametrize("result", FLOATS, ids=str)
def test_a_reduction_converts_its_input_when_eager_does(name, result):
    """Converted too early or too late, each row gives another result, far beyond a rounding."""
    rows = [[1e5, -1e5, 3], [2049, -2048, 2], [2**24 + 1, -(2**24), 2], [1e39, -1e39, 0]]
    x = torch.tensor(rows, dtype=torch.float64)
    for given in (x, x.float(), x[1:2].half(), x[:3].long()):
        if given.is_floating_point() or name != "nanmean":
            check(lambda x: getattr(torch, name)(x, 1, dtype=result), given)


@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.5, -2, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_norm_of_one_element_is_its_magnitude(order, dtype):
    limits = torch.finfo(dtype)
    x = torch.tensor([[limits.max], [-limits.tiny], [0], [-3], [math.nan]], dtype=dtype)
    check(lambda x: torch.linalg.vector_norm(x, order, dim=1), x, rtol=0, atol=0)
    check(lambda x: torch.linalg.vector_norm(x[:1], order), x, rtol=0, atol=0)
    assert not unfused()
    check(lambda x: torch.linalg.vector_norm(x[0, 0], order), x, rtol=0, atol=0)
    if order == 2:
        # With a dimension that a 0-d tensor lacks, eager does square it.
        check(lambda x: torch.linalg.vector_norm(x[0, 0], dim=0), x)


NUMBERS = [0.5, 0.0, -1.0, 1.0, 2.0, 1e39, math.inf, -math.inf, math.nan]
WITH_A_NUMBER = {
    "huber_loss": lambda x, number: F.huber_loss(x, x * 2, delta=number),
    "huber_loss, transposed": lambda x, number: F.huber_loss(x.T, x.T * 2, delta=number),
    "smooth_l1_loss": lambda x, number: F.smooth_l1_loss(x, x * 2, beta=number),
    "smooth_l1_loss, transposed": lambda x, number: F.smooth_l1_loss(x.T, x.T * 2, beta=number),
    "softshrink": lambda x, number: F.softshrink(x, number),
    "hardtanh": lambda x, number: torch._C._nn.hardtanh(x, number, 0.75),
    "celu": lambda x, number: F.celu(x, number),
    "softplus": lambda x, number: F.softplus(x, threshold=number),
    "renorm": lambda x, number: x.renorm(2, 0, number),
    "pdist": lambda x, number: F.pdist(x, number),
    "histc": lambda x, number: x.histc(4, number, 0.75),
    "addmm": lambda x, number: torch.addmm(x[0, :1], x, x.T, beta=number),
    "layer_norm": lambda x, number: F.layer_norm(x, (4,), eps=number),
    "vector_norm": lambda x, number: torch.linalg.vector_norm(x, number),
    "exponential": lambda x, number: x.clone().exponential_(number).new_ones(()),
    "geometric": lambda x, number: x.clone().geometric_(number).new_ones(()),
    "bernoulli": lambda x, number: x.clone().bernoulli_(number).new_ones(()),
    "normal": lambda x, number: x.clone().normal_(0, number).new_ones(()),
}


def outcome(function, *inputs):
    with contextlib.suppress(RuntimeError):
        return function(*inputs).cpu()


@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_good_call_does_not_vouch_for_a_bad_one(name, device):
    x = torch.rand(3, 4)
    for number in NUMBERS:
        expected = outcome(WITH_A_NUMBER[name], x, number)
        actual = outcome(WITH_A_NUMBER[name], x.to(device), number)
        assert (actual is None) == (expected is None), number
        assert_same(actual, expected, msg=lambda text, number=number: f"{number}: {text}")


@pytest.mark.parametrize("name", ["huber_loss", "huber_loss, transposed", "softshrink", "renorm"])
def test_a_bad_number_raises_at_the_call(name, device):
    x = torch.rand(3, 4).to(device)
    WITH_A_NUMBER[name](x, 0.5)
    with pytest.raises(RuntimeError):
        WITH_A_NUMBER[name](x, -0.5)


@pytest.mark.usefixtures("empty_caches")
def test_a_number_that_changes_costs_no_more_probes(device):
    x = on(device, torch.rand(3, 4))
    for step, name in itertools.product(
        range(1, 9), ["huber_loss", "smooth_l1_loss", "softshrink"]
    ):
        WITH_A_NUMBER[name](x, step / 10)
    assert count("ShapeProbe") == 1


@pytest.mark.usefixtures("empty_caches")
@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("name", ["ldl_solve", "lu_solve", "lu_unpack"])
def test_pivots_are_never_probed_with_zeros(name, has_out, device):
    matrix = torch.rand(5, 5) + 5 * torch.eye(5)
    factor = torch.linalg.ldl_factor if name == "ldl_solve" else torch.linalg.lu_factor
    inputs = factor(matrix + matrix.T)
    if name != "lu_unpack":
        inputs = (*inputs, torch.rand(5, 3))
    function = getattr(torch.linalg, name, torch.lu_unpack)
    expected = function(*inputs)
    out = {"out": on(device, tree_map(torch.zeros_like, expected))} if has_out else {}
    assert_same(function(*on(device, tuple(inputs)), **out), expected)
    assert count("ShapeProbe") == 0
