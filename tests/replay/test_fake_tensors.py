"""The tracer shares its dispatch key with the fake tensors that newer releases have in C++."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo import config
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.replay.twins import WARM_UP, Pair, warned
from tests.support import assert_same


@pytest.fixture(autouse=True)
def _fakes_in_cpp_where_the_release_has_them():
    has_them = hasattr(config, "use_cpp_fake_tensor")
    with config.patch({"use_cpp_fake_tensor": True} if has_them else {}):
        yield


def faked_size():
    """Far too large to compute for real."""
    with FakeTensorMode():
        return (torch.empty(1 << 30, 7) @ torch.empty(7, 1 << 20)).sum(1, keepdim=True).shape


def test_between_replays():
    pair = Pair(lambda x: x.sin() * 2).warm_up()
    assert faked_size() == (1 << 30, 1)
    pair.settle()


def test_on_another_thread_during_a_capture():
    with ThreadPoolExecutor(1) as pool, warned() as texts:
        Pair(lambda x: x.sin() * len(pool.submit(faked_size).result())).run(WARM_UP)
    assert ["another thread" in text for text in texts] == [True]


@pytest.mark.filterwarnings("ignore::torch_kiln.ReplayWarning")
def test_inside_a_captured_function():
    Pair(lambda x: x.sin() * len(faked_size())).run(WARM_UP + 3)


def test_torch_compile_after_a_capture():
    Pair(lambda x: x.sin() * 2).warm_up()
    x = torch.randn(5)
    assert_same(torch.compile(lambda x: x.cos() + 1, backend="kiln")(x), x.cos() + 1)
