"""The fuzzer's programs, replayed. `./dev fuzz` draws many more."""

import pytest

from tests.fuzz.instructions import INSTRUCTIONS
from tests.fuzz.machine import Bindings, Machine
from tests.fuzz.programs import check, run
from tests.fuzz.replayed import CALLS, check_replayed
from tests.replay.twins import WARM_UP
from tests.support import count


@pytest.mark.parametrize(
    "name", sorted(INSTRUCTIONS.keys() - {"convolve_by_tiles", "draw_on_host", "pick_by_mask"})
)
def test_each_instruction_is_replayed(name, device):
    program = [("create", 3), (name, 1), ("view", 2), ("write", 1), ("binary", 4)]
    check_replayed(program, Bindings((3, 4, 5), 0), device)
    assert count("ReplayedCall") >= (CALLS - WARM_UP) // 2


@pytest.mark.parametrize("choices", range(4))
def test_recurrent_layers_run_and_give_gradients(choices, device):
    program, bindings = [("recur", choices)], Bindings((3, 4, 5), choices)
    refused, _, results = run(program, Machine(device, bindings))
    assert refused == []
    # The output, and the gradients of the input, a state and two weights.
    assert len(results) >= 5
    assert count("KernelLaunch") > 0
    check(program, bindings, device)
