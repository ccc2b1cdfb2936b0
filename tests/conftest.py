import os
import re
from pathlib import Path

import pytest
import torch

import torch_kiln
from torch_kiln._build_info import TORCH_SERIES

# In this process, and in those that it starts.
os.environ["KILN_VERIFY"] = "1"


def pytest_collection_modifyitems(items):
    """A test that this release of PyTorch cannot pass must fail, so that the table stays true."""
    for line in Path(__file__).with_name("release_differences.txt").read_text().splitlines():
        if not line or line.startswith("#"):
            continue
        releases, pattern, reason = (column.strip() for column in line.split(" | "))
        if TORCH_SERIES not in releases.split():
            continue
        for item in items:
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason))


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
