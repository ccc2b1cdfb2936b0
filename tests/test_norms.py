"""Group, instance and weight norm, and the other layers that diffusion and speech models bring."""

import pytest
import torch
from torch.nn import functional as F

from tests.support import (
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
from torch_kiln import metrics

FORMATS = [torch.contiguous_format, torch.channels_last]
SUMS = {"rtol": 1e-4, "atol": 1e-4}


def activated_norm(groups):
    return lambda x, weight, bias: F.silu(F.group_norm(x, groups, weight, bias))


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("groups", [1, 4, 20])
@pytest.mark.parametrize("shape", [(3, 20, 5, 7), (1, 20, 5, 7), (3, 20, 1, 9)])
def test_group_norm(shape, groups, memory_format):
    def run(*inputs):
        result, gradients = with_gradients(activated_norm(groups))(*inputs)
        return result, gradients, result.stride(), gradients[0].stride()

    x = torch.randn(shape).to(memory_format=memory_format)
    check(run, *leaves(x, torch.randn(20), torch.randn(20)), **SUMS)
    assert not unfused()


@pytest.mark.parametrize("shape", [(3, 12), (2, 12, 9), (2, 12, 2, 3, 4)])
def test_group_norm_of_any_rank_and_without_parameters(shape):
    check(with_gradients(activated_norm(2)), *leaves(torch.randn(shape)), None, None, **SUMS)
    weight, bias = leaves(torch.randn(12), torch.randn(12))
    check(with_gradients(activated_norm(2)), torch.randn(shape), weight, bias, **SUMS)
    assert not unfused()


@pytest.mark.parametrize("memory_format", FORMATS)
def test_group_norm_keeps_its_digits_beside_a_large_mean(memory_format, device):
    x = (torch.randn(2, 8, 9, 9) + 1000).to(memory_format=memory_format)
    inputs = leaves(x, torch.randn(8), torch.randn(8))
    run = with_gradients(activated_norm(2))
    result, gradients = run(*leaves(*(each.detach().double() for each in inputs)))
    expected = result.float(), tuple(each.float() for each in gradients)
    assert_same(run(*on(device, inputs)), expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_an_infinity_spoils_only_its_group(memory_format):
    x = torch.randn(2, 8, 3, 3).to(memory_format=memory_format)
    x[0, 1, 0, 0], x[1, 7, 2, 1] = torch.inf, torch.nan
    check(lambda x: F.group_norm(x, 4), x)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_group_norm_of_bfloat16_with_float_parameters(memory_format):
    x = torch.randn(2, 8, 5, 5).bfloat16().to(memory_format=memory_format)
    inputs = leaves(x, torch.rand(8), torch.randn(8))
    check(with_gradients(lambda x, *rest: F.group_norm(x, 2, *rest)), *inputs, rtol=2e-2, atol=1e-2)
    assert not unfused()


@pytest.mark.parametrize(("memory_format", "launches"), list(zip(FORMATS, (1, 3), strict=True)))
def test_silu_shares_a_launch_with_group_norm_at_every_size(memory_format, launches):
    def step(*shape):
        metrics.clear_all()
        x = torch.randn(shape).to(memory_format=memory_format)
        check(activated_norm(4), x, torch.randn(shape[1]), torch.randn(shape[1]))
        assert count("KernelLaunch") == launches
        return count("KernelCompile") + count("ShapeProbe")

    step(2, 8, 5, 6)
    assert step(3, 12, 7, 4) == step(4, 16, 4, 4) == 0


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("is_affine", [False, True])
def test_instance_norm(memory_format, is_affine):
    def run(*inputs):
        result, gradients = with_gradients(
            lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias)
        )(*inputs)
        return result, gradients, result.stride()

    x = torch.randn(3, 5, 4, 6).to(memory_format=memory_format)
    parameters = leaves(torch.randn(5), torch.randn(5)) if is_affine else (None, None)
    check(run, *leaves(x), *parameters, **SUMS)
    assert not unfused()


@pytest.mark.parametrize("norm", [F.instance_norm, lambda y: F.group_norm(y, 2)])
def test_norms_keep_the_layout_between_convolutions(norm, device):
    """A convolution would copy an image that is not channels last."""
    inputs = integers(2, 1, 64, 64), integers(16, 1, 1, 1), integers(1, 16, 1, 1)

    def network(x, first, second):
        return F.conv2d(norm(F.conv2d(x, first)), second)

    moved, results = on(device, inputs), []
    assert peak_bytes(lambda: results.append(network(*moved))) < 1.5 * 16 * inputs[0].nbytes
    assert_same(results[0], network(*inputs), **SUMS)


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    direction = torch.randn(6, 5, 9)
    magnitude = torch.norm_except_dim(torch.randn(6, 5, 9), 2, dim)
    check(with_gradients(lambda *x: torch._weight_norm(*x, dim)), *leaves(direction, magnitude))
    assert not unfused()


@pytest.mark.parametrize("dim", [1, -1])
def test_glu(dim):
    for x in torch.randn(3, 6, 10), torch.randn(3, 10, 6).mT:
        check(with_gradients(lambda x: F.glu(x, dim)), *leaves(x))
    assert not unfused()


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_reduction_into_a_given_tensor(reduce):
    for out in torch.empty(0), torch.ones(5, 3).T, torch.ones(3, 5).double():
        check(lambda x, out: reduce(x, 1, out=out), integers(3, 4, 5), out)
    assert not unfused()


@pytest.mark.parametrize("loss", [F.smooth_l1_loss, F.huber_loss])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_gradients_of_robust_losses(loss, reduction):
    inputs = leaves(torch.randn(4, 9), torch.randn(4, 9))
    check(with_gradients(lambda *x: loss(*x, reduction=reduction)), *inputs)
    assert not unfused()
