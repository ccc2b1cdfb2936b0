"""Recurrent layers under autocast. The conformance tests cover the other operators."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from tests.support import assert_same, onednn

DEEP = {"num_layers": 2, "bidirectional": True}
CELLS = [nn.RNNCell, nn.GRUCell, nn.LSTMCell, functools.partial(nn.LSTMCell, bias=False)]
LAYERS = {
    "RNN": functools.partial(nn.RNN, **DEEP),
    "GRU": functools.partial(nn.GRU, **DEEP),
    "LSTM": functools.partial(nn.LSTM, **DEEP),
    "projected LSTM": functools.partial(nn.LSTM, proj_size=4, **DEEP),
}

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
]


def results_of(module, x, place, dtype, prepare=lambda x: x):
    moved = copy.deepcopy(module).to(place)
    with torch.autocast(place, dtype):
        results = tree_leaves(moved(prepare(x.to(place))))
    results = [each for each in results if each is not None and each.is_floating_point()]
    sum(each.float().mean() for each in results).backward()
    return results, [each.grad for each in moved.parameters()]


def compare(*arguments, **options):
    module, x, dtype = arguments
    actual, expected = (results_of(module, x, place, dtype, **options) for place in ("kiln", "cpu"))
    tolerance = 4 * torch.finfo(dtype).eps
    assert_same(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("is_half", [False, True], ids=["float32", "half"])
@pytest.mark.parametrize("kind", CELLS)
def test_cells(kind, is_half, dtype):
    compare(kind(8, 6), torch.randn(5, 8).to(dtype if is_half else torch.float32), dtype)


@pytest.mark.parametrize("is_half", [False, True], ids=["float32", "half"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, is_packed, is_half, dtype):
    x = torch.randn(4, 3, 8).to(dtype if is_half else torch.float32)
    pack = functools.partial(pack_padded_sequence, lengths=[4, 2, 1])
    # oneDNN's LSTM takes bfloat16 and float16 only on some CPUs. The next test covers it.
    with onednn(name != "LSTM" or is_packed):
        compare(LAYERS[name](8, 6), x, dtype, prepare=pack if is_packed else lambda x: x)


def test_an_lstm_that_eager_gives_to_onednn_is_half_precision_throughout(dtype):
    """Autocast casts every argument of `mkldnn_rnn_layer`."""
    lstm, x = LAYERS["LSTM"](8, 6), torch.randn(4, 3, 8)
    results, _ = results_of(lstm, x, "kiln", dtype)
    tolerance = 4 * torch.finfo(dtype).eps
    expected = [each.to(dtype) for each in tree_leaves(lstm(x))]
    assert_same(results, expected, rtol=tolerance, atol=tolerance)
