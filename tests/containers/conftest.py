import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributions import Distribution


@pytest.fixture(autouse=True)
def _default_validation(monkeypatch):
    """An earlier test's `torch.compile` may have turned it off."""
    monkeypatch.setattr(Distribution, "_validate_args", True)


@pytest.fixture
def fresh_dynamo(_default_validation):
    # What the first call of torch.compile in a process does.
    Distribution.set_default_validate_args(False)
    torch._dynamo.reset()
    counters.clear()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
    torch._dynamo.reset()
