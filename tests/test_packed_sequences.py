"""Packing and padding batches of sequences, which are gathers whose lengths are data."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tests.replay.twins import CLOSE, pair_of
from tests.support import EXACT, check, integers, unfused, with_gradients

LENGTHS = [4, 4, 2, 1]


@pytest.mark.parametrize("features", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_packing_and_its_gradient(batch_first, is_transposed, features):
    def pack(x):
        x = x.transpose(0, int(is_transposed))
        packed = pack_padded_sequence(x, LENGTHS, batch_first)
        assert packed.batch_sizes.tolist() == [4, 3, 2, 2]
        assert packed.data.is_contiguous()
        return packed.data

    sizes = (4, 5) if batch_first != is_transposed else (5, 4)
    check(with_gradients(pack), integers(*sizes, *features, grad=True), **EXACT)
    assert unfused() == {}


@pytest.mark.parametrize("total_length", [None, 6])
@pytest.mark.parametrize("batch_first", [False, True])
def test_padding_and_its_gradient(batch_first, total_length):
    def pad(data):
        packed = PackedSequence(data.T, torch.tensor([4, 3, 2, 2]))
        padded, lengths = pad_packed_sequence(packed, batch_first, -torch.inf, total_length)
        assert lengths.tolist() == LENGTHS
        assert padded.transpose(0, int(batch_first)).is_contiguous()
        return padded

    check(with_gradients(pad), integers(3, 11, grad=True), **EXACT)
    assert unfused() == {}


def round_trip(x):
    return pad_packed_sequence(pack_padded_sequence(x, LENGTHS), padding_value=1)[0]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16, torch.complex64])
def test_other_dtypes(dtype):
    check(round_trip, integers(5, 4, 2).to(dtype), **EXACT)


def test_the_paddings_contents_reach_nothing():
    def gradient(x):
        padded = round_trip(x)
        return padded, torch.autograd.grad(padded, x, x[:4].detach())

    x = integers(5, 4)
    x[2:, 2:] = torch.nan
    check(gradient, x.requires_grad_(), **EXACT)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([1, 2], "decreasing order"), ([2, 0], "greater than 0"), ([2], "equal to batch_size")],
)
def test_wrong_lengths_raise_eagers_errors(lengths, message, device):
    with pytest.raises(RuntimeError, match=message):
        pack_padded_sequence(torch.ones(3, 2, device=device), lengths)


def test_a_replay_notices_new_lengths():
    def make(device):
        layer = nn.GRU(2, 3).to(device)
        return lambda x: pad_packed_sequence(layer(pack_padded_sequence(x, lengths))[0])[0].detach()

    lengths = torch.tensor(LENGTHS)
    pair = pair_of(make, inputs=lambda: (torch.randn(4, 4, 2),), **CLOSE).warm_up()
    lengths[1:3] = 3
    pair.settle()
