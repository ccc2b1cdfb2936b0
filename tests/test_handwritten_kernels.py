"""Matmuls, convolutions and pooling, on every path that sizes and strides can choose.

Inputs of matmuls are small integers, so that every order of summing gives the same bits.
"""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_kiln
from tests.support import (
    EXACT,
    assert_identical,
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

LAYOUTS = {
    "dense": lambda rows, columns: (integers(rows, columns), lambda x: x),
    "transposed": lambda rows, columns: (integers(columns, rows), torch.t),
    "strided": lambda rows, columns: (integers(rows + 1, 2 * columns), lambda x: x[1:, ::2]),
    "expanded": lambda rows, columns: (integers(1, columns), lambda x: x.expand(rows, columns)),
}
MATMUL_SIZES = [
    (1, 1, 1),
    (1, 700, 1100),
    (3, 37, 2100),
    (11, 530, 128),
    (150, 40, 1),
    (150, 40, 3),
    (33, 1100, 150),
    (71, 5, 67),
    (790, 64, 17),
    (100, 2100, 600),
]


@pytest.mark.parametrize(("rows", "k", "columns"), MATMUL_SIZES)
def test_matmuls_in_every_layout(rows, k, columns):
    def linear(left, right, bias):
        return torch.addmm(bias, view_left(left), view_right(right), beta=2, alpha=3).relu()

    for make_left, make_right in itertools.product(LAYOUTS.values(), repeat=2):
        left, view_left = make_left(rows, k)
        right, view_right = make_right(k, columns)
        check(linear, left, right, integers(columns), **EXACT)
    assert not unfused()


@pytest.mark.parametrize(
    ("rows", "k", "columns"),
    [*MATMUL_SIZES[:-1], (2, 9000, 5), (50, 700, 2), (7, 33, 9), (40, 600, 330)],
)
def test_matmuls_of_doubles_in_every_layout(rows, k, columns):
    """No float holds these sums."""

    def linear(left, right, bias):
        return torch.addmm(bias, view_left(left), view_right(right), beta=2**30 + 1).relu()

    for make_left, make_right in itertools.product(LAYOUTS.values(), repeat=2):
        left, view_left = make_left(rows, k)
        right, view_right = make_right(k, columns)
        inputs = left.double() * (2**26 + 1), right.double(), integers(columns).double()
        check(linear, *inputs, **EXACT)
    assert not unfused()
    assert count("KernelLaunch") == len(LAYOUTS) ** 2


def test_a_weight_of_doubles_is_packed_and_its_matmul_transposed():
    x, weight = integers(40, 300).double(), integers(70, 300).double()
    check(lambda x, w: [F.linear(x + n, w).T.contiguous() for n in range(5)], x, weight, **EXACT)
    there = on(torch_kiln.device(), (x, weight))
    for _ in range(5):
        assert_identical(F.linear(*there), F.linear(x, weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [(5, 2, 20, 30), (3, 20, 9, 70), (300, 3, 3, 3), (2, 70, 30, 1)])
def test_batched_matmuls(sizes, dtype):
    batch, rows, k, columns = sizes
    inputs = integers(batch, rows, k), integers(batch, columns, k), integers(rows, 1)
    inputs = [each.to(dtype) for each in inputs]
    check(with_gradients(lambda a, b, c: torch.baddbmm(c, a, b.mT)), *leaves(*inputs), **EXACT)
    assert not unfused()


def test_a_factor_of_zero_ignores_nan_without_another_kernel():
    inputs = torch.full((20, 20), torch.nan), integers(20, 30), integers(30, 20)
    check(lambda *x: torch.addmm(*x, beta=0.5), *inputs, **EXACT)
    compiled = count("KernelCompile")
    assert check(lambda *x: torch.addmm(*x, beta=0), *inputs, **EXACT).isfinite().cpu().all()
    check(lambda nan, a, b: torch.addmm(a, nan, b.T, alpha=0), *inputs, **EXACT)
    assert count("KernelCompile") <= compiled + 1  # for isfinite


def test_bias_activation_and_residual_share_the_matmuls_launch():
    def block(x, weight, bias):
        return x + F.relu(F.linear(x, weight, bias))

    check(block, integers(3, 20, 50), integers(50, 50), integers(50), **EXACT)
    assert count("KernelLaunch") == 1


@pytest.mark.parametrize(
    "follow",
    [
        lambda p, x: p.T.contiguous(),
        lambda p, x: p.view(4, 15, 5, 8).transpose(1, 2).contiguous(),
        lambda p, x: p.view(40, 60) + x[:, 0],  # rows and columns are split differently
        lambda p, x: p[:, 1:] * 2,
        lambda p, x: p.softmax(1),
        lambda p, x: p * (x @ x.T)[:, :40],
        lambda p, x: x.add_(p),  # writes an operand
        lambda p, x: torch.cat([p, x], 1),
    ],
)
def test_what_follows_a_matmul(follow):
    check(lambda x, weight: follow(x @ weight, x), integers(60, 40), integers(40, 40))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (torch.mm, [(200, 1300), (1300, 300)]),
        (F.conv2d, [(2, 64, 40, 40), (80, 64, 3, 3)]),
        (F.conv2d, [(1, 96, 16, 16), (128, 96, 3, 3)]),
        (lambda a, b: a.double() @ b.double(), [(200, 700), (700, 100)]),
        (lambda x, w: F.conv2d(x, w, groups=20), [(2, 160, 30, 30), (160, 8, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, groups=160), [(2, 160, 30, 30), (160, 1, 5, 5)]),
    ],
)
def test_a_matmuls_bits_do_not_depend_on_the_threads(function, sizes):
    inputs = on(torch_kiln.device(), leaves(*map(torch.randn, sizes)))
    threads = torch.get_num_threads()
    results = []
    try:
        for number in (1, 2, 5):
            torch.set_num_threads(number)
            results.append(on("cpu", with_gradients(function)(*inputs)))
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    ("rows", "k", "columns"), [(1, 20_000, 64), (8, 20_000, 128), (96, 20_000, 96)]
)
def test_long_matmuls_are_about_as_accurate_as_eagers(rows, k, columns):
    left, right = torch.rand(rows, k), torch.rand(k, columns)
    exact = left.double() @ right.double()
    device = torch_kiln.device()
    for view in (right, right.T.contiguous().T):
        error = ((left.to(device) @ view.to(device)).cpu() - exact).abs().max()
        assert error <= max(2 * (left @ view - exact).abs().max(), exact.max() * 2**-21)


def test_matmuls_write_into_views():
    def into_parts(left, right, out):
        torch.mm(left, right, out=out[1:6, :7])
        torch.addmm(right[0], left, right, out=out.T[7:12, 3:10])
        torch.bmm(left[None, :1], right[None], out=out[None, 11:, ::2])
        return out

    check(into_parts, integers(5, 9), integers(9, 7), integers(12, 14), **EXACT)
    assert not unfused()
    check(lambda x, y: torch.addmm(x, y, y, out=x), integers(4, 4), integers(4, 4), **EXACT)


CONVOLUTIONS = [
    # channels, filters, side, taps, settings
    (3, 16, 21, 7, {"stride": 2, "padding": 3}),
    (64, 70, 9, 3, {"padding": 1}),
    (100, 20, 8, 3, {"stride": 2, "padding": 1}),
    (600, 40, 5, 1, {}),
    (20, 24, 9, 1, {"stride": 2}),
    (5, 1, 12, (2, 4), {"stride": (3, 1), "padding": (0, 5)}),
    (1, 6, 12, 3, {"dilation": (2, 3), "padding": 2}),
    (8, 8, 1, 3, {"stride": 2, "padding": 1}),
    (4, 5, 6, 1, {"padding": 2}),
    (3, 9, 16, 4, {"stride": 4}),
    (2, 7, 23, 10, {"stride": 5}),
    (6, 5, 14, (3, 4), {"stride": (2, 4), "dilation": (3, 2), "padding": 1}),
]
GROUPED = [
    (99, 120, 9, 3, {"groups": 3, "padding": 1}),
    (128, 140, 7, 3, {"groups": 2, "stride": 2, "padding": 1}),
    (160, 128, 5, 1, {"groups": 4}),
    (200, 64, 8, 3, {"groups": 2, "dilation": 2}),
]
SMALL_GROUPS = [
    (152, 152, 14, 3, {"groups": 19, "padding": 1}),
    (48, 48, 9, 3, {"groups": 3, "stride": 2, "padding": 1}),
    (48, 48, 7, 3, {"groups": 2, "dilation": 2, "padding": 2}),
    (20, 20, 7, 3, {"groups": 5, "padding": 1}),
    (6, 12, 7, 5, {"groups": 6, "padding": 2}),
    (9, 210, 5, 1, {"groups": 3}),
    (80, 24, 6, (1, 2), {"groups": 2, "stride": (1, 3)}),
    (12, 56, 6, 2, {"groups": 2}),
]


@pytest.mark.parametrize(
    ("channels", "filters", "side", "taps", "settings"), CONVOLUTIONS + GROUPED + SMALL_GROUPS
)
def test_convolutions_and_their_gradients(channels, filters, side, taps, settings):
    taps, groups = nn.modules.utils._pair(taps), settings.get("groups", 1)
    formats = (torch.contiguous_format, torch.channels_last)
    for image_format, filter_format in itertools.product(formats, repeat=2):
        image = integers(3, channels, side, side + 2).to(memory_format=image_format)
        weight = integers(filters, channels // groups, *taps).to(memory_format=filter_format)
        inputs = leaves(image, weight, integers(filters))
        check(with_gradients(lambda *x: F.conv2d(*x, **settings)), *inputs, **EXACT)
    check(
        lambda x, w: F.conv2d(x[:, :, ::2, 1:], w, padding=4, groups=groups), image, weight, **EXACT
    )
    assert not unfused()


@pytest.mark.parametrize(("channels", "filters", "side", "taps", "settings"), CONVOLUTIONS)
def test_depthwise_convolutions_and_their_gradients(channels, filters, side, taps, settings):
    channels += filters
    weight = integers(channels, 1, *nn.modules.utils._pair(taps))
    for memory_format in (torch.contiguous_format, torch.channels_last):
        image = integers(3, channels, side, side + 2).to(memory_format=memory_format)
        inputs = leaves(image, weight, integers(channels))
        check(
            with_gradients(lambda *x: F.conv2d(*x, groups=channels, **settings)), *inputs, **EXACT
        )
    assert not unfused()


@pytest.mark.parametrize("taps", [2, 3, 5, 6, 7, 9])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_windows_slide_along_lines_of_any_length(taps, stride):
    convolve = with_gradients(lambda *x: F.conv2d(*x, None, stride, taps // 2, groups=27))
    for width in (1, 7, 8, 9, 17, 200):
        check(convolve, *leaves(integers(2, 27, 4, width), integers(27, 1, taps, taps)), **EXACT)
    assert not unfused()


@pytest.mark.parametrize("width", [1, 2, 4, 8, 12])
def test_a_nan_stays_in_its_group_and_window(width):
    image, weight = integers(2, 5 * width, 9, 11), integers(5 * width, width, 3, 3)
    image[0, width, 4, 10], image[1, -1, 0, 0] = torch.nan, torch.inf
    convolve = with_gradients(lambda *x: F.conv2d(*x, padding=1, groups=5))
    check(convolve, *leaves(image, weight), **EXACT)


TRANSPOSED = [
    # channels, filters, taps, settings
    (20, 33, 2, {"stride": 2}),
    (70, 3, 4, {"stride": 2, "padding": 1}),
    (8, 9, 3, {"stride": 2, "padding": 1, "output_padding": 1}),
    (32, 32, 6, {"stride": 2}),
    (5, 1, 16, {"stride": 8, "padding": 4, "output_padding": 3}),
    (4, 6, 3, {"stride": 5, "output_padding": 4}),
    (4, 6, 3, {"dilation": 3, "padding": 2, "output_padding": 2}),
    (4, 6, 4, {"stride": 4, "dilation": 6, "padding": 5}),
    (64, 66, 4, {"stride": 2, "groups": 2}),
    (12, 18, 4, {"stride": 2, "padding": 1, "groups": 3}),
    (19, 19, 8, {"stride": 4, "padding": 2, "groups": 19}),
]


@pytest.mark.parametrize(("channels", "filters", "taps", "settings"), TRANSPOSED)
@pytest.mark.parametrize("sides", [(1,), (37,), (9, 12)], ids=str)
def test_transposed_convolutions_and_their_gradients(channels, filters, taps, settings, sides):
    transpose = F.conv_transpose1d if len(sides) == 1 else F.conv_transpose2d
    convolve = with_gradients(lambda *x: transpose(*x, **settings))
    weight = integers(channels, filters // settings.get("groups", 1), *[taps] * len(sides))
    layouts = integers(2, channels, *sides), integers(2, *sides, channels).movedim(-1, 1)
    for image in layouts[: 1 if sides == (1,) else 2]:
        inputs = leaves(image, weight, integers(filters))
        result, _ = check(convolve, *inputs, **EXACT)
        assert result.stride() == convolve(*inputs)[0].stride()
    assert not unfused()


@pytest.mark.parametrize(("taps", "padding", "launches"), [(16, 0, 1), (32, 8, 4)])
def test_a_large_stride_takes_few_launches(taps, padding, launches):
    inputs = integers(1, 4, 3, 3), integers(4, 2, taps, taps), integers(2)
    check(lambda *x: F.conv_transpose2d(*x, 16, padding), *inputs, **EXACT)
    assert count("KernelLaunch") == launches


@pytest.mark.parametrize("groups", [1, 2, 5, 70])
@pytest.mark.parametrize(
    ("length", "taps", "settings"),
    [
        (700, 4, {"padding": 3}),
        (40, 31, {"padding": 15}),
        (33, 3, {"stride": 2}),
        (9, 3, {"dilation": 2}),
        (1, 1, {}),
    ],
)
def test_convolutions_of_sequences(groups, length, taps, settings):
    convolve = with_gradients(lambda *x: F.conv1d(*x, groups=groups, **settings))
    weight = integers(70, 70 // groups, taps)
    check(convolve, *leaves(integers(2, 70, length), weight, integers(70)), **EXACT)
    check(convolve, *leaves(integers(2, length + 1, 70).transpose(1, 2), weight), **EXACT)
    assert not unfused()


POOLING_WINDOWS = [(2,), (3, 2, 1), (3, 1, 1), ((1, 3), (2, 1), (0, 1)), (2, 3), (2, 2, 1), (1, 5)]


@pytest.mark.parametrize("settings", POOLING_WINDOWS, ids=str)
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("divisor", [{}, {"count_include_pad": False}, {"divisor_override": -3}])
def test_average_pooling(settings, ceil_mode, divisor):
    def pool(x):
        return F.avg_pool2d(x, *settings, ceil_mode=ceil_mode, **divisor)

    image = integers(2, 19, 9, 12)
    check(with_gradients(pool), *leaves(image.clone()))
    check(with_gradients(pool), *leaves(image.to(memory_format=torch.channels_last)))
    image[0, 0, 0], image[0, 1, ::3, ::2] = torch.inf, torch.nan
    check(pool, image)
    assert not unfused()


@pytest.mark.parametrize("settings", POOLING_WINDOWS, ids=str)
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_max_pooling_breaks_ties_as_eager_does(settings, ceil_mode, memory_format):
    def pool(x, **more):
        return F.max_pool2d(x, *settings, ceil_mode=ceil_mode, **more)

    image = integers(2, 19, 9, 12).to(memory_format=memory_format)
    image[0, 0], image[0, 1, ::3, ::2] = -torch.inf, torch.nan
    check(lambda x: pool(x, return_indices=True), image, **EXACT)
    check(with_gradients(pool), *leaves(image), **EXACT)
    assert not unfused()


def residual_block(x, first, second, mean, variance):
    y = F.batch_norm(F.conv2d(x, first, padding=1), mean, variance).relu()
    return (F.batch_norm(F.conv2d(y, second, padding=1), mean, variance) + x).relu()


def residual_inputs():
    weights = [integers(8, 8, 3, 3) / 8 for _ in range(2)]
    return integers(2, 8, 6, 6), *weights, integers(8), torch.rand(8) + 1


def test_batch_norm_activation_and_residual_share_a_convolutions_launch():
    result = check(residual_block, *residual_inputs())
    assert count("KernelLaunch") == 2
    assert result.is_contiguous()


@pytest.mark.parametrize(
    "between",
    [
        lambda y: F.conv2d(y, y.new_ones(8, 1, 3, 3), padding=1, groups=8),
        lambda y: F.conv2d(y, y.new_ones(8, 4, 3, 3), padding=1, groups=2),
        lambda y: F.conv_transpose2d(y, y.new_ones(8, 8, 3, 3)),
        lambda y: F.avg_pool2d(y, 2),
        lambda y: F.avg_pool2d(y, 4),
        lambda y: F.interpolate(y, scale_factor=2),
        lambda y: F.group_norm(y, 2),
        lambda y: y.flatten(2).roll(1, 2).view_as(y),
        lambda y: torch.cat([y[:, 4:], y[:, :4]], 1),
        lambda y: F.pad(y, (1, 0, 2, 1)),
        lambda y: F.scaled_dot_product_attention(y / 64, y / 64, y / 64),
        lambda y: y.max(1, keepdim=True).values * y,
    ],
)
def test_the_layout_between_convolutions_cannot_be_seen(between):
    def network(x, first, second):
        return F.conv2d(between(F.conv2d(x, first).relu()), second).sum(0)

    inputs = integers(2, 3, 8, 8), integers(8, 3, 3, 3), integers(4, 8, 1, 1)
    check(with_gradients(network), *leaves(*inputs), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_upsampling_between_convolutions_takes_eagers_pixels(mode, dtype):
    """ATen has a kernel for each layout, so calls at which the two differ fall back to it."""

    def network(x, first, second):
        return F.conv2d(F.interpolate(F.conv2d(x, first), mode=mode, **amount), second)

    scales = [{"scale_factor": scale} for scale in (2, 2.02, 1, 1.01, 0.5, 0.51, 3, (2, 2.02))]
    for amount, width in itertools.product([*scales, {"size": (98, 147)}], (20, 49, 70)):  # noqa: B007
        inputs = integers(1, 4, 20, width), integers(4, 4, 1, 1), integers(2, 4, 1, 1)
        x, first, second = (each.to(dtype) for each in inputs)
        check(with_gradients(network), *leaves(x), first, second, rtol=1e-5, atol=2e-3)


def test_upsampling_by_two_keeps_the_layout_between_convolutions(device):
    """A convolution would copy an image that is not channels last."""
    x, weight = on(device, (integers(1, 8, 64, 64), integers(8, 8, 1, 1)))
    results = []

    def peak(scale):
        def network():
            large = F.interpolate(F.conv2d(x, weight), scale_factor=scale)
            results.append(F.conv2d(large, weight[:1]))

        return peak_bytes(network)

    assert peak(2) + 3 * x.nbytes < peak(2.001)


def test_work_after_a_failure_reads_images_in_their_planned_layout():
    x, first, second, *_ = on(torch_kiln.device(), inputs := residual_inputs())
    hidden = F.conv2d(x, first)
    bad = x.flatten()[torch.tensor([10**6], device=x.device)]
    result = F.conv2d(hidden, second)
    del hidden
    with pytest.raises(IndexError):
        bad.cpu()
    assert_same(result, F.conv2d(F.conv2d(*inputs[:2]), inputs[2]))


def test_cross_entropy_and_its_gradient_reuse_the_memory_of_the_logits():
    x, weight = on(torch_kiln.device(), leaves(torch.randn(512, 4), torch.randn(4, 4096)))
    labels = torch.randint(4096, (512,)).to(x.device)
    scores = 512 * 4096 * 4
    assert peak_bytes(lambda: F.cross_entropy(x @ weight, labels).backward()) < 1.1 * scores


@pytest.mark.parametrize("padding", [None, 3])
def test_an_embeddings_gradient(padding):
    def look_up(table, ids):
        return F.embedding(ids.T, table, padding_idx=padding).transpose(0, 2)

    inputs = integers(700, 130, grad=True), torch.randint(9, (40, 7)) ** 3
    check(with_gradients(look_up), *inputs, **EXACT)
    assert not unfused()
