"""3x3 convolutions by Winograd's method, and the data on which it must not be trusted."""

import itertools

import pytest
import torch
from torch.nn import functional as F

import torch_kiln
from tests.support import (
    EXACT,
    assert_identical,
    check,
    count,
    integers,
    leaves,
    on,
    unfused,
    with_gradients,
)


def nonzero_integers(*sizes):
    """A filter with a zero counts as masked, and does not use Winograd's method."""
    values = integers(*sizes)
    return values.masked_fill(values == 0, 1)


# All are large enough for Winograd's method.
TILED = [
    # batch, channels, filters, height, width, padding
    (2, 32, 32, 14, 14, 1),
    (3, 48, 80, 13, 15, 1),
    (1, 80, 48, 20, 33, 0),
    (2, 64, 144, 9, 16, (2, 3)),
    (2, 576, 208, 12, 11, 1),
    (30, 32, 64, 2, 6, 1),
    (3, 32, 48, 40, 42, (0, 1)),
]


@pytest.mark.parametrize("sizes", TILED, ids=str)
def test_convolutions_by_tiles_and_their_gradients(sizes):
    batch, channels, filters, height, width, padding = sizes
    formats = (torch.contiguous_format, torch.channels_last)
    for image_format, filter_format in itertools.product(formats, repeat=2):
        image = integers(batch, channels, height, width).to(memory_format=image_format)
        weight = nonzero_integers(filters, channels, 3, 3).to(memory_format=filter_format)
        inputs = leaves(image, weight, integers(filters))
        check(with_gradients(lambda *x: F.conv2d(*x, padding=padding).relu()), *inputs, **EXACT)
    assert not unfused()
    assert count("WinogradConvolution") >= 4
    assert count("WinogradFilterGradient") == 4


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", range(3), ids=["image", "filter", "gradient"])
def test_tiles_keep_infinities_and_nan_where_direct_convolution_has_them(value, where):
    inputs = [
        nonzero_integers(*sizes) for sizes in ((2, 32, 18, 19), (48, 32, 3, 3), (2, 48, 16, 17))
    ]
    inputs[where][1, 5, 2, 1] = value

    def convolve(image, weight, grad):
        result = F.conv2d(*(wanted := leaves(image, weight)))
        return [result.detach(), *torch.autograd.grad(result, wanted, grad)]

    expected = convolve(*inputs)
    if where == 1:
        # The weight meets the zeros around the gradient, and only its own channel differs.
        _, weight, grad = inputs
        padded = F.conv2d(F.pad(grad, [2] * 4), weight.flip(2, 3).transpose(0, 1))
        expected[1][:, 5] = padded[:, 5]
    actual = on("cpu", convolve(*on(torch_kiln.device(), inputs)))
    torch.testing.assert_close(actual, expected, equal_nan=True, **EXACT)
    assert count("WinogradFallback") > 0


@pytest.mark.parametrize("filters", [slice(None), slice(1, None), slice(-1, None)], ids=str)
@pytest.mark.parametrize(
    "lay_out",
    [
        lambda weight: weight,
        lambda weight: weight.contiguous(memory_format=torch.channels_last),
        lambda weight: torch.cat([weight, weight], 1)[:, 32:],
    ],
)
def test_a_causal_filter_hides_later_pixels_exactly(filters, lay_out, device):
    image, weight = torch.randn(2, 32, 16, 16), torch.randn(32, 32, 3, 3)
    weight[filters, :, 2] = 0
    changed = image.clone()
    changed[:, :, 7:] *= 3
    before, after, weight = on(device, (image, changed, weight))
    results = [F.conv2d(each, lay_out(weight), padding=1).cpu() for each in (before, after)]
    assert_identical(*[each[:, filters, :7] for each in results])


def test_a_filter_that_is_causal_by_its_padding_hides_later_pixels_exactly(device):
    image, weight = on(device, (torch.randn(2, 32, 16, 16), torch.randn(32, 32, 3, 3)))
    changed = image.clone()
    changed[:, :, 7:] *= 1e6
    results = [F.conv2d(each, weight, padding=2).cpu() for each in (image, changed)]
    assert_identical(*[each[:, :, :7] for each in results])
    assert count("WinogradConvolution") == 2


def test_tiny_taps_hide_huge_pixels(device):
    image, weight = torch.randn(2, 32, 16, 16), torch.randn(32, 32, 3, 3)
    weight[:, :, 2] *= 1e-12
    image[:, :, 7:] = 1e6
    check(lambda *x: F.conv2d(*x, padding=1)[:, :, :7], image, weight, rtol=1e-5, atol=1e-4)
    assert count("WinogradConvolution") == 1


@pytest.mark.parametrize("density", [0.002, 0.05, 1])
@pytest.mark.parametrize("tiny_share", [0.002, 0.5])
@pytest.mark.parametrize("side", [32, 19])
def test_results_of_one_sign_keep_it_and_their_digits(density, tiny_share, side):
    def sparse(*sizes):
        return torch.rand(sizes) * (torch.rand(sizes) < density)

    def convolve(image, weight, grad):
        result = F.conv2d(*(wanted := leaves(image, weight)), padding=1)
        return [result.detach(), *torch.autograd.grad(result, wanted, grad)]

    weight = torch.rand(48, 64, 3, 3) + 1e-3
    weight[torch.rand(weight.shape) < tiny_share] = 1e-12
    inputs = sparse(2, 64, side, side), weight, sparse(2, 48, side, side)
    check(convolve, *inputs, rtol=1e-3, atol=0)
    assert (count("WinogradConvolution"), count("WinogradFilterGradient")) == (2, 1)


def test_a_few_cancelled_results_are_summed_again_by_themselves():
    """One pixel and one gradient are alone in their channels, and just outside one window."""
    image, grad = torch.rand(1, 32, 20, 20), torch.rand(1, 32, 20, 20)
    image[0, 3], grad[0, 5] = 0, 0
    image[0, 3, 8, 8], grad[0, 5, 8, 8], grad[0, 5, 9, 9] = 1 / 3, 1 / 7, 1e-9

    def filter_gradient(image, weight, grad):
        return torch.autograd.grad(F.conv2d(image, *leaves(weight), padding=1), weight, grad)

    check(filter_gradient, image, torch.rand(32, 32, 3, 3) + 1, grad, rtol=1e-3, atol=0)
    assert (count("WinogradFilterGradient"), count("WinogradFallback")) == (1, 0)


def test_tiles_are_about_as_accurate_as_eager():
    convolve = with_gradients(lambda *x: F.conv2d(*x, padding=1))
    inputs = torch.rand(4, 128, 20, 20), torch.randn(96, 128, 3, 3)

    def results(target):
        result, gradients = convolve(*leaves(*[each.to(target, copy=True) for each in inputs]))
        return [each.detach().cpu() for each in (result, *gradients)]

    for exact, eager, own in zip(
        *map(results, (torch.float64, "cpu", torch_kiln.device())), strict=True
    ):
        assert (own - exact).abs().max() <= max(
            2 * (eager - exact).abs().max(), exact.abs().max() * 2**-21
        )
    assert (count("WinogradConvolution"), count("WinogradFilterGradient")) == (2, 1)
    assert count("WinogradFallback") == 0
