"""LSTM and GRU layers, which the device runs a sequence at a time."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_kiln
from tests.support import assert_same, count, fusion, on, unfused

pytestmark = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])


@pytest.fixture(autouse=True)
def _without_onednn(monkeypatch):
    """Its LSTM has no second derivative and no tangent."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def compare(function, layer, *inputs):
    device = torch_kiln.device()
    actual = function(copy.deepcopy(layer).to(device), *on(device, inputs))
    assert_same(actual, function(layer, *on("cpu", inputs)), rtol=1e-4, atol=1e-6)


def total_of(results):
    return sum((each + index).sin().mean() for index, each in enumerate(tree_leaves(results)))


def gradients(layer, *inputs, **options):
    results = layer(*inputs)
    leaves = [*tree_leaves(inputs), *layer.parameters()]
    return results, torch.autograd.grad(total_of(results), leaves, **options)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False},
        {"batch_first": True, "num_layers": 2},
        {"bidirectional": True, "num_layers": 2},
    ],
    ids=str,
)
def test_results_and_gradients(kind, options, length):
    layer = kind(3, 6, **options)
    x = torch.randn((2, length, 3) if layer.batch_first else (length, 2, 3), requires_grad=True)
    sweeps = layer.num_layers * (1 + layer.bidirectional)
    states = tuple(torch.randn(sweeps, 2, 6, requires_grad=True) for _ in range(2))
    compare(gradients, layer, x, states if kind is nn.LSTM else states[0])


def test_second_derivatives(kind):
    def curvature(layer, x):
        _, first = gradients(layer, x, create_graph=True)
        return torch.autograd.grad(total_of(first), [x, *layer.parameters()])

    compare(curvature, kind(3, 4, 2, bidirectional=True), torch.randn(3, 2, 3, requires_grad=True))


def jacobian(layer, x):
    return torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))[0]).tangent


def transformed(layer, x):
    return torch.func.grad(lambda x: total_of(layer(x)))(x)


def inferred(layer, x):
    with torch.inference_mode():
        return layer(x)


def recomputed(layer, x):
    return torch.autograd.grad(total_of(checkpoint(layer, x, use_reentrant=False)), x)


def overwritten(layer, x):
    output = layer(x)[0].relu_()
    return torch.autograd.grad(output.sum(), x)


@pytest.mark.parametrize("use", [jacobian, tangent, transformed, inferred, recomputed, overwritten])
def test_other_uses(kind, use):
    compare(use, kind(3, 4, batch_first=True), torch.randn(2, 3, 3, requires_grad=True))


def test_dropout_acts_between_the_layers_in_training_alone(kind):
    layer, x = kind(3, 4, 2, dropout=1.0), torch.randn(3, 2, 3, requires_grad=True)
    compare(gradients, layer, x)
    compare(gradients, layer.eval(), x)


def test_a_step_of_time_takes_few_operators(kind, device):
    layer = kind(3, 4).to(device)

    def operators(length):
        before = count("RecordedOp")
        layer(torch.ones(length, 2, 3, device=device))[0].sum().backward()
        return count("RecordedOp") - before

    operators(1)
    assert operators(20) - operators(10) <= 10 * 5
    torch_kiln.sync()
    assert unfused() == {}


def test_without_fusion(kind):
    with fusion(False):
        compare(gradients, kind(3, 4), torch.randn(3, 2, 3, requires_grad=True))
    assert {f"_{kind.__name__.lower()}_cell{end}" for end in ("", "_backward")} <= unfused().keys()


def test_new_sizes_compile_nothing(kind):
    layer = kind(3, 4)
    for length, batch in [(6, 2), (7, 3), (8, 5), (9, 4), (10, 7)]:
        compiled = count("KernelCompile")
        compare(gradients, layer, torch.randn(length, batch, 3, requires_grad=True))
    assert count("KernelCompile") == compiled
