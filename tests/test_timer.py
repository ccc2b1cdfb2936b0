"""`torch.utils.benchmark.Timer` has to run the work that it is asked to time."""

import itertools

import pytest
import torch
from torch.utils.benchmark import Timer

from tests.support import count


def launches():
    """A clock that counts kernels."""
    return float(count("KernelLaunch"))


@pytest.mark.parametrize(
    ("statement", "kernels"),
    [("x @ x", 1), ("y = (x + 1).relu()", 1), ("drop(x)", 2), ("for _ in range(3):\n  x @ x", 3)],
)
def test_each_repetition_runs_in_full(statement, kernels, device):
    def drop(x):
        (x @ x).add_(1).T @ x

    names = {"device": device, "drop": drop}
    timer = Timer(statement, "x = torch.ones(8, 8, device=device)", timer=launches, globals=names)
    assert timer.blocked_autorange(min_run_time=5).mean == kernels
    assert timer.timeit(5).mean == timer.timeit(7).mean == kernels


def test_a_statement_for_the_cpu_is_timed_without_the_device(device, monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr("torch_kiln._C.end_timed_statement", calls.__next__)
    Timer("x + 1", globals={"x": torch.ones(2)}).timeit(50)
    # After the setup, and after each of the warm-up's two repetitions.
    assert next(calls) == 3
