"""The fuzzer's programs, replayed. `./dev fuzz` draws many more."""

import pytest

from tests.fuzz.instructions import INSTRUCTIONS
from tests.fuzz.machine import Bindings
from tests.fuzz.replayed import CALLS, check_replayed
from tests.replay.twins import WARM_UP
from tests.support import count


@pytest.mark.parametrize("name", sorted(INSTRUCTIONS.keys() - {"convolve_by_tiles"}))
def test_each_instruction_is_replayed(name, device):
    program = [("create", 3), (name, 1), ("view", 2), ("write", 1), ("binary", 4)]
    check_replayed(program, Bindings((3, 4, 5), 0), device)
    assert count("ReplayedCall") >= (CALLS - WARM_UP) // 2
