import gc
import warnings

import pytest

import torch_kiln


@pytest.fixture(autouse=True)
def _no_unexpected_warning(request):
    """A test that expects one catches it, or has a filter of its own."""
    with warnings.catch_warnings():
        if request.node.get_closest_marker("filterwarnings") is None:
            warnings.simplefilter("error", torch_kiln.ReplayWarning)
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Some tests and some refusals run the collector, which need not visit all imported code."""
    gc.freeze()
    yield
    gc.unfreeze()
