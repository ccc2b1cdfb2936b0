"""Recurrent layers, which the device runs a sequence at a time."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_kiln
from tests.support import assert_identical, assert_same, count, fusion, on, onednn, unfused

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}
pytestmark = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def _without_onednn():
    """Its LSTM has no second derivative and no tangent."""
    with onednn(False):
        yield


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
    compare(gradients, layer, x, states_for(layer, 2))
    assert unfused() == {}


class OnPacked(nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x, *state):
        first = self.layer.batch_first
        packed = pack_padded_sequence(x, self.lengths, first, enforce_sorted=False)
        output, last = self.layer(packed, *state)
        return pad_packed_sequence(output, first, 0.5, x.size(int(first)))[0], last


def states_for(layer, batch):
    sizes = layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size
    states = tuple(torch.randn(sizes, requires_grad=True) for _ in range(2))
    return states if isinstance(layer, nn.LSTM) else states[0]


@pytest.mark.parametrize("fuses", [True, False])
@pytest.mark.parametrize("lengths", [[1], [4, 4], [2, 5, 1, 5, 3], [6, 2, 3, 5] * 3], ids=str)
def test_packed_batches(kind, lengths, fuses):
    layer = kind(3, 5, 2, batch_first=True, bidirectional=True)
    x = torch.randn(len(lengths), 6, 3, requires_grad=True)
    with fusion(fuses):
        compare(gradients, OnPacked(layer, lengths), x, states_for(layer, len(lengths)))
    assert bool(unfused()) != fuses


# Few rows in all, several groups of rows, several panels, and several blocks of K.
@pytest.mark.parametrize(
    ("length", "batch", "width"), [(2, 7, 83), (3, 101, 17), (6, 5, 150), (5, 5, 530)]
)
def test_sizes_beyond_one_block(kind, length, batch, width):
    layer, x = kind(3, width, bidirectional=width < 500), torch.randn(length, batch, 3)
    compare(gradients, layer, x.requires_grad_(), states_for(layer, batch))


@pytest.mark.parametrize("lengths", [[40], [9, 8, 3], [*range(1, 14)] * 2], ids=len)
def test_any_number_of_threads_gives_the_same_bits(kind, lengths, device):
    layer = OnPacked(kind(3, 400 if len(lengths) < 9 else 130, bidirectional=True), lengths)
    x = torch.randn(max(lengths), len(lengths), 3).to(device).requires_grad_()
    layer.to(device)
    usual, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3, 8):
            torch.set_num_threads(threads)
            results.append(on("cpu", gradients(layer, x)))
    finally:
        torch.set_num_threads(usual)
    for other in results[1:]:
        assert_identical(other, results[0])


def test_huge_and_missing_values_stay_in_their_sequence(kind):
    x = torch.randn(5, 7, 1)
    x[2, :6, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e3, -1e3, 1e-20])
    layer = kind(1, 4, bidirectional=True)
    compare(lambda layer, x: gradients(layer, x.requires_grad_())[1][0], layer, x)
    compare(inferred, layer, x)


@pytest.mark.parametrize("sizes", [[2, 2, 1], [2, 1, 3], [3, 2, 2], [3, 3, 0]], ids=str)
def test_a_packed_batch_that_is_malformed_fares_as_in_eager(kind, sizes, device):
    def outcome(layer, data):
        try:
            return layer(PackedSequence(data, torch.tensor(sizes)))[0].data.cpu()
        except RuntimeError:
            return torch.empty(0)

    compare(outcome, kind(3, 4), torch.randn(6, 3))


@pytest.mark.parametrize("is_packed", [False, True])
def test_second_derivatives(kind, is_packed):
    def curvature(layer, x):
        _, first = gradients(layer, x, create_graph=True)
        return torch.autograd.grad(total_of(first), [x, *layer.parameters()])

    layer, x = kind(3, 4, 2, bidirectional=True), torch.randn(3, 2, 3, requires_grad=True)
    compare(curvature, OnPacked(layer, [2, 3]) if is_packed else layer, x)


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


def detached(layer, x):
    output, last = layer(x)
    return output, [each.detach_() for each in tree_leaves(last)]


@pytest.mark.parametrize(
    "use", [jacobian, tangent, transformed, inferred, recomputed, overwritten, detached]
)
def test_other_uses(kind, use):
    compare(use, kind(3, 4, batch_first=True), torch.randn(2, 3, 3, requires_grad=True))


@pytest.mark.parametrize("use", [jacobian, inferred, recomputed, overwritten])
def test_other_uses_of_packed_batches(kind, use):
    compare(use, OnPacked(kind(3, 4), [1, 2, 2]), torch.randn(2, 3, 3, requires_grad=True))


def test_dropout_acts_between_the_layers_in_training_alone(kind):
    layer, x = kind(3, 4, 2, dropout=1.0), torch.randn(3, 2, 3, requires_grad=True)
    compare(gradients, layer, x)
    compare(gradients, layer.eval(), x)


def test_without_fusion(kind):
    with fusion(False):
        compare(gradients, kind(3, 4), torch.randn(3, 2, 3, requires_grad=True))
    assert {"_recur", "_recur_backward"} <= unfused().keys()


@pytest.mark.parametrize("is_packed", [False, True])
def test_new_sizes_make_no_graph_and_compile_nothing(kind, is_packed):
    layer = kind(3, 4, bidirectional=True)
    for iteration, (length, batch) in enumerate([(6, 2), (7, 3), (8, 5), (9, 4), (10, 7)]):
        if iteration == 2:
            torch_kiln.metrics.clear_all()
        lengths = torch.randint(2, length, [batch]).tolist()
        x = torch.randn(length, batch, 3, requires_grad=True)
        compare(gradients, OnPacked(layer, lengths) if is_packed else layer, x)
    assert count("UncachedCompile") == count("KernelCompile") == count("ShapeProbe") == 0
