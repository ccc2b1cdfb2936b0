import os

import pytest
import torch

import torch_kiln

# In this process, and in those that it starts.
os.environ["KILN_VERIFY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    """No test touches the user's disk cache, and in this process every miss is a compile."""
    os.environ["KILN_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
    torch_kiln.runtime.initialize_cache(None)


@pytest.fixture(autouse=True)
def device():
    device = torch_kiln.device()
    torch.manual_seed(0)
    torch_kiln.metrics.clear_all()
    yield device
    torch_kiln.wait_device_ops()


@pytest.fixture
def empty_caches():
    torch_kiln.runtime.clear_cache()
