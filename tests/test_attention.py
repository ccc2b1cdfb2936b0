"""Attention and its gradients, with masks, shared keys and dropout."""

import pytest
import torch
from torch.nn import functional as F

import torch_kiln
from tests.support import (
    assert_identical,
    assert_same,
    check,
    fusion,
    leaves,
    on,
    peak_bytes,
    unfused,
    with_gradients,
)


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


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("sizes", ATTENTION_SIZES[:4], ids=str)
def test_attention_with_dropout_over_rows_that_are_wholly_filled(sizes, fill):
    """So small a rate drops nothing. The scores are exact, so the fill rounds them in one way."""
    mask = torch.where(torch.rand(2, 1, *sizes[2:4]) < 0.2, fill, 0)
    mask[0, 0, ::3] = fill
    inputs = leaves(*[each.detach().round() for each in attention_inputs(*sizes)])
    attend = attention({"attn_mask": mask, "dropout_p": 1e-12, "scale": 1 / 16})
    check(with_gradients(attend), *inputs, rtol=1e-5, atol=2e-5)
    assert not unfused()


@pytest.mark.filterwarnings("error")
def test_attention_with_dropout_draws_anew_on_each_iteration_of_a_pure_scan():
    def body(query, _):
        return attention({"dropout_p": 0.5})(query, key, value), None

    def run(is_pure):
        torch.manual_seed(3)
        steps = torch.empty(3, device=query.device)
        last, _ = torch_kiln.scan(body, query.contiguous(), steps, is_fn_pure=is_pure)
        return on("cpu", (last, torch.autograd.grad(last.sum(), (query, key, value))))

    query, key, value = on(torch_kiln.device(), attention_inputs(2, 2, 9, 9, 8))
    assert_same(run(is_pure=True), run(is_pure=False))


def test_attention_with_dropout_stores_no_scores():
    inputs = on(torch_kiln.device(), attention_inputs(1, 1, 1024, 1024, 8))
    run = with_gradients(attention({"dropout_p": 0.1, "is_causal": True}))
    results = []
    assert peak_bytes(lambda: results.append(run(*inputs))) < 1024 * 1024


# Heads, the keys' heads, queries, keys and width. The keys are split into runs of 64, which grow
# longer past 4,096 keys.
DECODING_SIZES = [
    (2, 2, 1, 64, 16),
    (3, 3, 1, 65, 1),
    (6, 2, 1, 1000, 33),
    (4, 2, 4, 321, 15),
    (7, 1, 3, 130, 130),
    (2, 1, 1, 4096, 8),
    (4, 2, 2, 4097, 7),
    (1, 1, 1, 9001, 24),
]


def between(keys, first, end):
    positions = torch.arange(keys)
    return (positions >= first) & (positions < end)


def ends(keys, *shape):
    return torch.randint(1, keys + 1, (*shape, 1))


DECODING_MASKS = {
    "none": lambda heads, length, keys: None,
    "shared tail": lambda heads, length, keys: between(keys, 0, keys // 2)[None],
    "tail of each row": lambda heads, length, keys: between(keys, 0, ends(keys, 2, heads, length)),
    "bias of each head": lambda heads, length, keys: 3 * torch.randn(1, heads, 1, keys),
    "left padding": lambda heads, length, keys: between(keys, ends(keys, 2, 1, 1) - 1, keys),
    "last key alone": lambda heads, length, keys: between(keys, keys - 1, keys)[None],
    "empty heads": lambda heads, length, keys: between(
        keys, 0, torch.arange(heads).view(1, -1, 1, 1) % 2 * keys
    ),
    "empty rows": lambda heads, length, keys: torch.arange(2 * length).view(2, 1, -1, 1) % 2 > 0,
    "all empty": lambda heads, length, keys: torch.full((length, keys), -torch.inf),
    "strided": lambda heads, length, keys: torch.randn(keys, length).T,
}


@pytest.mark.parametrize("sizes", DECODING_SIZES, ids=str)
@pytest.mark.parametrize("mask", DECODING_MASKS)
def test_attention_for_few_queries(sizes, mask):
    """The gradients start from the logsumexp that the forward pass leaves."""
    heads, _, length, keys, _ = sizes
    attend = attention({"attn_mask": DECODING_MASKS[mask](heads, length, keys)})
    check(with_gradients(attend), *attention_inputs(*sizes), rtol=1e-5, atol=2e-5)
    assert not unfused()


def test_runs_of_keys_whose_scores_are_far_apart():
    query, key, value = (each.detach().round() for each in attention_inputs(4, 2, 2, 700, 16))
    bias = 100.0 * torch.tensor([[0, 3, -3, 3, 1, -9, 2], [-9, -8, -7, -6, -5, -4, -3]])
    check(attention({"attn_mask": bias.repeat_interleave(100, 1)}), query, key, value)
    assert not unfused()


@pytest.mark.parametrize("sizes", [(8, 2, 1, 3000, 64), (2, 1, 3, 9001, 33)], ids=str)
def test_attention_for_few_queries_has_the_same_bits_on_any_number_of_threads(sizes, device):
    inputs, usual = on(device, attention_inputs(*sizes)), torch.get_num_threads()
    run = with_gradients(attention({"attn_mask": between(sizes[3], 70, sizes[3] - 99)[None]}))
    results = []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(on("cpu", run(*inputs)))
    finally:
        torch.set_num_threads(usual)
    assert_identical(results[1:], results[:-1])
    assert not unfused()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_boolean", [True, False])
@pytest.mark.parametrize("filled", [50, 64, 65, 203])
@pytest.mark.parametrize("length", [1, 50])
def test_the_masked_tail_of_a_static_cache_is_never_read(length, filled, is_boolean, dtype, device):
    query, key, value = (x.detach().to(dtype) for x in attention_inputs(4, 2, length, 300, 24))
    mask = torch.ones(length, 300, dtype=torch.bool).tril(filled - length)
    clean = query.float(), key.float(), value.float()
    expected = attention({"attn_mask": mask})(*clean).to(dtype)
    key[:, :, filled:] = value[:, :, filled:] = torch.nan
    if not is_boolean:
        mask = torch.where(mask, 0, -torch.inf).to(dtype)
    assert_same(attention({"attn_mask": mask})(*on(device, (query, key, value))), expected)
    assert not unfused()
