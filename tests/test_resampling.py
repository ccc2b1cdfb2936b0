"""Upsampling, and pooling over any window, in each layout."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from tests.support import (
    EXACT,
    assert_same,
    check,
    count,
    integers,
    leaves,
    on,
    unfused,
    with_gradients,
)
from torch_kiln import metrics

LAYOUTS = {
    "row-major": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
}
MODES = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
]
WINDOWS = [(4,), (5, 1, 2), ((7, 2), (2, 3), (3, 1)), ((1, 11), 1, (0, 5)), ((13, 17),), (9, 4, 4)]


def with_specials(image):
    image = image.clone()
    image[0, 0], image[0, 1, ::3, ::2], image[1, 1, 1::4, -1] = -torch.inf, torch.nan, torch.inf
    return image


def check_with_strides(function, image, **tolerances):
    def run(x):
        result, (gradient,) = with_gradients(function)(x)
        return result, gradient, result.stride(), gradient.stride()

    check(run, *leaves(image.clone()), **tolerances)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_upsampling(layout, mode, dtype):
    image = LAYOUTS[layout](integers(2, 19, 6, 10).to(dtype))
    scales = [{"scale_factor": scale} for scale in (2, 3, 0.5, (1, 4), 2.7)]
    for amount in [*scales, {"size": (1, 1)}, {"size": (25, 131)}]:

        def upsample(x, amount=amount):
            return F.interpolate(x, **mode, **amount)

        scale = 100 * torch.finfo(dtype).eps * max(1, upsample(image).numel() / image.numel())
        check_with_strides(upsample, image, rtol=0, atol=scale)
        check(upsample, with_specials(image))
    assert not unfused()


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_upsampling_of_signals(mode):
    for signal in integers(2, 9, 12), integers(2, 12, 9).mT:
        check_with_strides(lambda x: F.interpolate(x, scale_factor=4, mode=mode), signal)
        check_with_strides(lambda x: F.interpolate(x, 5, mode=mode), signal)
    assert not unfused()


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_pixels_are_eagers_where_positions_round(mode, dtype):
    for width, wanted, channels in itertools.product((3, 14, 26), (7, 41, 82, 141), (1, 4)):
        image = torch.arange(width * channels, dtype=dtype).view(1, 1, width, channels)
        check_with_strides(
            lambda x, wanted=wanted: F.interpolate(x, (2, wanted), mode=mode),
            image.permute(0, 3, 1, 2),
            **EXACT,
        )


def test_upsampling_shares_a_launch_with_what_follows(device):
    def merge(small, large):
        return (F.interpolate(small, large.shape[2:], mode="bilinear") + large).relu()

    small, large = map(LAYOUTS["channels-last"], (integers(2, 8, 3, 4), integers(2, 8, 7, 9)))
    moved = on(device, (small, large))
    assert_same(merge(*moved), merge(small, large))
    assert count("KernelLaunch") == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_average_pools(layout, dtype):
    image = LAYOUTS[layout](integers(2, 19, 13, 17).to(dtype))
    divisors = {}, {"count_include_pad": False}, {"divisor_override": -3}
    for window, ceil_mode, divisor in itertools.product(WINDOWS, (False, True), divisors):

        def pool(x, window=window, ceil_mode=ceil_mode, divisor=divisor):
            return F.avg_pool2d(x, *window, ceil_mode=ceil_mode, **divisor)

        check_with_strides(pool, image)
        check(pool, with_specials(image), **EXACT)
    check_with_strides(lambda x: F.avg_pool2d(x, 1280, ceil_mode=True), image)
    assert not unfused()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_and_dilated_max_pools_break_ties_as_eager_does(layout, dtype):
    image = LAYOUTS[layout](with_specials(integers(2, 19, 13, 17).to(dtype)))
    dilated = [(2, 1, 1, 3), (3, 2, 1, 2), ((5, 2), 1, (2, 0), (2, 7))]
    for window, ceil_mode in itertools.product(WINDOWS + dilated, (False, True)):

        def pool(x, window=window, ceil_mode=ceil_mode, **more):
            return F.max_pool2d(x, *window, ceil_mode=ceil_mode, **more)

        check(lambda x, pool=pool: pool(x, return_indices=True), image, **EXACT)
        check_with_strides(pool, image, **EXACT)
    assert not unfused()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_adaptive_pools(layout, pool):
    image = LAYOUTS[layout](integers(2, 19, 13, 17))
    for size in 2, (5, 7), (13, 1), (20, 40):
        check_with_strides(lambda x, size=size: pool(x, size), image)
        check(pool, with_specials(image), size)
    assert not unfused()


@pytest.mark.parametrize(
    "pool", [F.avg_pool1d, F.max_pool1d, F.adaptive_avg_pool1d, F.adaptive_max_pool1d]
)
def test_pools_of_signals(pool):
    for signal in integers(2, 9, 120), integers(2, 120, 9).mT:
        check(with_gradients(lambda x: pool(x, 25)), *leaves(signal))
    assert not unfused()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_floats_are_resampled_as_floats(dtype):
    def resample(x):
        return F.avg_pool2d(F.max_pool2d(F.interpolate(x, scale_factor=2), 5, 1, 2), 4)

    def run(x):
        result = resample(x)
        return result, torch.autograd.grad(result.sum(), x)

    check(run, *leaves(integers(2, 3, 6, 8).to(dtype)), **EXACT)
    assert not unfused()


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
def test_new_sizes_ratios_and_windows_compile_nothing(layout):
    def step(side, ratio, taps):
        def resample(x):
            large = F.interpolate(x, scale_factor=ratio, mode="bilinear")
            return F.adaptive_avg_pool2d(F.avg_pool2d(large, taps, 1), side)

        check(with_gradients(resample), *leaves(LAYOUTS[layout](integers(2, 5, side, side + 1))))

    step(5, 2, 4)
    metrics.clear_all()
    for case in (7, 3, 5), (9, 1.5, 6), (20, 0.7, 7):
        step(*case)
    assert count("KernelCompile") == count("ShapeProbe") == 0
    assert not unfused()
