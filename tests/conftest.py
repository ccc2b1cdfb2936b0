import pytest
import torch

import torch_kiln


@pytest.fixture(scope="session")
def device():
    return torch_kiln.device()


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch_kiln.sync()
    torch_kiln.metrics.clear_all()
