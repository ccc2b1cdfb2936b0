"""Attention and its gradients, with masks, shared keys and dropout."""

import pytest
import torch
from torch.nn import functional as F

import torch_kiln
from tests.support import (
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
