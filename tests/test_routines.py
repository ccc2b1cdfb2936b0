"""Products, attention and convolutions, on every path that sizes and strides can choose.

Inputs of products are small integers, so that every order of summing gives the same bits.
"""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_kiln
from tests.support import (
    assert_identical,
    assert_same,
    check,
    count,
    fusion,
    on,
    peak_bytes,
    unfused,
)

EXACT = {"rtol": 0, "atol": 0}


def integers(*sizes, grad=False):
    return torch.randint(-3, 4, sizes).float().requires_grad_(grad)


def with_gradients(function):
    def run(*inputs):
        result = function(*inputs)
        seed = (torch.arange(result.numel()) % 5 - 2.0).view(result.shape).to(result.device)
        leaves = [each for each in inputs if each is not None and each.requires_grad]
        return result, torch.autograd.grad(result, leaves, seed)

    return run


def leaves(*inputs):
    return [each.requires_grad_() for each in inputs]


LAYOUTS = {
    "dense": lambda rows, columns: (integers(rows, columns), lambda x: x),
    "transposed": lambda rows, columns: (integers(columns, rows), torch.t),
    "strided": lambda rows, columns: (integers(rows + 1, 2 * columns), lambda x: x[1:, ::2]),
    "expanded": lambda rows, columns: (integers(1, columns), lambda x: x.expand(rows, columns)),
}
PRODUCT_SIZES = [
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


@pytest.mark.parametrize(("rows", "depth", "columns"), PRODUCT_SIZES)
def test_products_in_every_layout(rows, depth, columns):
    def linear(left, right, bias):
        return torch.addmm(bias, view_left(left), view_right(right), beta=2, alpha=3).relu()

    for make_left, make_right in itertools.product(LAYOUTS.values(), repeat=2):
        left, view_left = make_left(rows, depth)
        right, view_right = make_right(depth, columns)
        check(linear, left, right, integers(columns), **EXACT)
    assert not unfused()


@pytest.mark.parametrize("sizes", [(5, 2, 20, 30), (3, 20, 9, 70), (300, 3, 3, 3), (2, 70, 30, 1)])
def test_batched_products(sizes):
    batch, rows, depth, columns = sizes
    inputs = integers(batch, rows, depth), integers(batch, columns, depth), integers(rows, 1)
    check(with_gradients(lambda a, b, c: torch.baddbmm(c, a, b.mT)), *leaves(*inputs), **EXACT)
    assert not unfused()


def test_a_factor_of_zero_ignores_nan_without_another_kernel():
    inputs = torch.full((20, 20), torch.nan), integers(20, 30), integers(30, 20)
    check(lambda *x: torch.addmm(*x, beta=0.5), *inputs, **EXACT)
    compiled = count("KernelCompile")
    assert check(lambda *x: torch.addmm(*x, beta=0), *inputs, **EXACT).isfinite().cpu().all()
    check(lambda nan, a, b: torch.addmm(a, nan, b.T, alpha=0), *inputs, **EXACT)
    assert count("KernelCompile") <= compiled + 1  # for isfinite


def test_bias_activation_and_residual_share_the_products_launch():
    def block(x, weight, bias):
        return x + F.relu(F.linear(x, weight, bias))

    check(block, integers(3, 20, 50), integers(50, 50), integers(50), **EXACT)
    assert count("KernelLaunch") == 1


@pytest.mark.parametrize(
    "follow",
    [
        lambda p, x: p.T.contiguous(),
        lambda p, x: p.view(4, 15, 5, 8).transpose(1, 2).contiguous(),
        lambda p, x: p.view(40, 60) + x[:, 0],  # rows and columns are cut elsewhere
        lambda p, x: p[:, 1:] * 2,
        lambda p, x: p.softmax(1),
        lambda p, x: p * (x @ x.T)[:, :40],
        lambda p, x: x.add_(p),  # writes a factor
        lambda p, x: torch.cat([p, x], 1),
    ],
)
def test_what_follows_a_product(follow):
    check(lambda x, weight: follow(x @ weight, x), integers(60, 40), integers(40, 40))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (torch.mm, [(200, 1300), (1300, 300)]),
        (F.conv2d, [(2, 64, 40, 40), (80, 64, 3, 3)]),
        (F.conv2d, [(1, 96, 16, 16), (128, 96, 3, 3)]),
    ],
)
def test_a_products_bits_do_not_depend_on_the_threads(function, sizes):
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
    ("rows", "depth", "columns"), [(1, 20_000, 64), (8, 20_000, 128), (96, 20_000, 96)]
)
def test_long_products_are_about_as_accurate_as_eagers(rows, depth, columns):
    left, right = torch.rand(rows, depth), torch.rand(depth, columns)
    exact = left.double() @ right.double()
    device = torch_kiln.device()
    for view in (right, right.T.contiguous().T):
        error = ((left.to(device) @ view.to(device)).cpu() - exact).abs().max()
        assert error <= max(2 * (left @ view - exact).abs().max(), exact.max() * 2**-21)


def test_products_write_into_views():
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
]
GROUPED = [
    (99, 120, 9, 3, {"groups": 3, "padding": 1}),
    (128, 140, 7, 3, {"groups": 2, "stride": 2, "padding": 1}),
    (160, 128, 5, 1, {"groups": 4}),
    (200, 64, 8, 3, {"groups": 2, "dilation": 2}),
]


@pytest.mark.parametrize(
    ("channels", "filters", "side", "taps", "settings"), CONVOLUTIONS + GROUPED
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


def nonzero_integers(*sizes):
    """A filter with a zero counts as masked, and is not run by tiles."""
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


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", range(3), ids=["image", "filter", "gradient"])
def test_tiles_keep_infinities_and_nan_where_plain_sums_have_them(value, where):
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


def test_a_causal_filter_hides_later_pixels_exactly():
    image, weight = torch.randn(2, 32, 16, 16), torch.randn(32, 32, 3, 3)
    weight[:, :, 2] = 0
    changed = image.clone()
    changed[:, :, 7:] = 1e6
    before, after, weight = on(torch_kiln.device(), (image, changed, weight))
    results = [F.conv2d(each, weight, padding=1).cpu() for each in (before, after)]
    assert_identical(*[each[:, :, :7] for each in results])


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


@pytest.mark.parametrize("groups", [1, 2, 70])
@pytest.mark.parametrize(
    ("length", "taps", "settings"),
    [(700, 4, {"padding": 3}), (33, 3, {"stride": 2}), (9, 3, {"dilation": 2}), (1, 1, {})],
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


def test_work_after_a_failure_reads_images_in_their_planned_layout():
    x, first, second, *_ = on(torch_kiln.device(), inputs := residual_inputs())
    hidden = F.conv2d(x, first)
    bad = x.flatten()[torch.tensor([10**6], device=x.device)]
    result = F.conv2d(hidden, second)
    del hidden
    with pytest.raises(IndexError):
        bad.cpu()
    assert_same(result, F.conv2d(F.conv2d(*inputs[:2]), inputs[2]))


def attention_inputs(heads, key_heads, length, keys, width):
    def heads_inside(number, rows):
        return torch.randn(2, rows, number, width).transpose(1, 2)

    return leaves(
        heads_inside(heads, length), heads_inside(key_heads, keys), heads_inside(key_heads, keys)
    )


ATTENTION_SIZES = [
    (3, 3, 70, 70, 32),
    (4, 2, 5, 131, 80),
    (6, 2, 1, 37, 64),
    (8, 1, 1, 37, 5),
    (1, 1, 130, 600, 16),
    (2, 2, 50, 1, 1),
]
MASKS = {
    "plain": lambda length, keys: {},
    "causal": lambda length, keys: {"is_causal": True},
    "padding": lambda length, keys: {"attn_mask": torch.rand(2, 1, 1, keys) < 0.7},
    "bias": lambda length, keys: {"attn_mask": torch.randn(keys, length).T.contiguous()},
    "empty rows": lambda length, keys: {"attn_mask": torch.rand(2, 1, length, 1) < 0.5},
    "scaled": lambda length, keys: {"scale": -0.1},
}


def attention(settings):
    def attend(query, key, value):
        moved = on(query.device, settings)
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **moved)

    return attend


@pytest.mark.parametrize("sizes", ATTENTION_SIZES, ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_attention_and_its_gradients(sizes, mask):
    settings = MASKS[mask](*sizes[2:4])
    check(with_gradients(attention(settings)), *attention_inputs(*sizes), rtol=1e-5, atol=2e-5)
    assert not unfused()


def test_attention_passes_nan_on():
    query, key, value = (each.detach() for each in attention_inputs(2, 2, 30, 30, 8))
    query[0, 0, 3, 1] = key[1, 1, 20, 0] = torch.nan
    for settings in ({}, {"is_causal": True}):
        check(attention(settings), query, key, value)


@pytest.mark.parametrize("sizes", ATTENTION_SIZES[:4], ids=str)
@pytest.mark.parametrize("mask", ["plain", "causal", "padding"])
def test_attention_with_dropout_does_not_depend_on_fusion(sizes, mask):
    inputs = on(torch_kiln.device(), attention_inputs(*sizes))
    run = with_gradients(attention(MASKS[mask](*sizes[2:4]) | {"dropout_p": 0.3}))
    torch.manual_seed(1)
    fused = on("cpu", run(*inputs))
    assert not unfused()
    with fusion(False):
        torch.manual_seed(1)
        assert_same(run(*inputs), fused, rtol=1e-5, atol=2e-5)


def test_attention_with_dropout_equals_eager_with_the_same_mask():
    """With the identity for values, the result shows the mask."""
    query, key, value = attention_inputs(2, 2, 64, 64, 64)
    device = torch_kiln.device()

    def on_device(*inputs):
        torch.manual_seed(2)
        return attention({"dropout_p": 0.25})(*inputs)

    identity = torch.eye(64).expand_as(value)
    kept = on_device(*on(device, (query, key, identity))).cpu() != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.015)
    assert not torch.equal(kept[0], kept[1])

    def on_cpu(query, key, value):
        return ((query @ key.mT / 8).softmax(-1) * kept / 0.75) @ value

    def second_order(attend, *inputs):
        (grad,) = torch.autograd.grad(attend(*inputs).square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().mean(), inputs)

    inputs, moved = (query, key, value), on(device, (query, key, value))
    assert_same(with_gradients(on_device)(*moved), with_gradients(on_cpu)(*inputs))
    assert_same(second_order(on_device, *moved), second_order(on_cpu, *inputs))


@pytest.mark.filterwarnings("error")
def test_attention_with_dropout_draws_anew_on_each_turn_of_a_pure_scan():
    def turn(query, _):
        return attention({"dropout_p": 0.5})(query, key, value), None

    def run(is_pure):
        torch.manual_seed(3)
        steps = torch.empty(3, device=query.device)
        last, _ = torch_kiln.scan(turn, query.contiguous(), steps, is_fn_pure=is_pure)
        return on("cpu", (last, torch.autograd.grad(last.sum(), (query, key, value))))

    query, key, value = on(torch_kiln.device(), attention_inputs(2, 2, 9, 9, 8))
    assert_same(run(is_pure=True), run(is_pure=False))


def test_attention_with_dropout_stores_no_scores():
    inputs = on(torch_kiln.device(), attention_inputs(1, 1, 1024, 1024, 8))
    run = with_gradients(attention({"dropout_p": 0.1, "is_causal": True}))
    results = []
    assert peak_bytes(lambda: results.append(run(*inputs))) < 1024 * 1024


def test_cross_entropy_and_its_gradient_lie_over_the_scores():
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
