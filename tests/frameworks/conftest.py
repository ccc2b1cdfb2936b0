import pytest
from accelerate.state import AcceleratorState

from tests.support import count


@pytest.fixture(autouse=True)
def _kernels_ran():
    """Several of these libraries move a model back to the CPU, where the results match too."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    assert count("KernelLaunch") > 0
