"""Where the planner puts temporaries, which must not show in any result."""

import pytest
import torch
from torch.nn import functional as F

import torch_kiln
from tests.fuzz.layers import BETWEEN_SEQUENCES, through_sequences
from tests.support import (
    EXACT,
    assert_identical,
    check,
    integers,
    leaves,
    on,
    peak_bytes,
    with_gradients,
)

MIB = 2**20


def sequence_and_filters():
    return integers(2, 3, 37), integers(20, 3, 3), integers(5, 20, 2)


@pytest.mark.parametrize("name", BETWEEN_SEQUENCES)
def test_an_operator_between_convolutions_of_sequences(name):
    between, is_exact = BETWEEN_SEQUENCES[name]
    tolerances = EXACT if is_exact else {"rtol": 1e-4, "atol": 1e-3}
    check(
        with_gradients(through_sequences(between)), *leaves(*sequence_and_filters()), **tolerances
    )


def test_a_sequence_between_convolutions_is_not_copied(device):
    inputs = on(device, (integers(1, 1, 2**14), integers(64, 1, 3), integers(1, 64, 3)))
    kept = []
    peak = peak_bytes(lambda: kept.append(through_sequences(torch.relu)(*inputs)))
    assert 4 * MIB * 0.99 < peak < 5 * MIB


def test_aten_finishes_such_a_sequence_after_a_failure(device):
    def normalized(x, first, last):
        hidden = F.conv1d(x, first)
        # It fails once the first convolution has run, and before the norm has.
        torch._assert_async(hidden.amax() < (0 if x.device == device else 1000))
        return F.conv1d(F.group_norm(hidden, 2).round(decimals=0) + hidden, last)

    inputs = sequence_and_filters()
    result = normalized(*on(device, inputs))
    with pytest.raises(RuntimeError, match="Expected Tensor with single nonzero value"):
        torch_kiln.sync()
    assert_identical(result, normalized(*inputs))


def test_the_arena_has_no_gap_that_the_order_of_steps_would_leave(device):
    """The second temporary outlives the first, whose place is too small for the third."""

    def chain(x, wide, narrow, wider, last):
        return x @ wide @ narrow @ wider @ last

    widths = [2, 768, 256, 1024, 2]
    weights = [integers(*widths[at : at + 2]).sign() for at in range(4)]
    inputs = on(device, (torch.zeros(1024, 2), *weights))
    kept = []
    assert 5 * MIB <= peak_bytes(lambda: kept.append(chain(*inputs))) < 5.5 * MIB
