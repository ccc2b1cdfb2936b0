"""Threads, forks and data loaders."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_kiln
from tests.support import assert_same, count, run_script
from torch_kiln import runtime


@pytest.fixture
def other():
    """Runs a function on a second thread, which lives on between calls."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result(timeout=60)


@pytest.mark.usefixtures("empty_caches")
def test_threads_that_share_a_model_each_keep_their_own_graph(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    moved = copy.deepcopy(model).to(device)

    def gradient(model, x):
        return torch.autograd.grad(model(x).square()[:, 0].sum(), model[0].weight)[0].cpu()

    def work(_):
        for _ in range(50):
            x = torch.randn(4, 8)
            assert_same(gradient(moved, x.to(device)), gradient(model, x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert count("ExecuteComputation") == 200
    assert runtime.get_num_cached_compilation_graph() == 1


def test_uses_by_two_threads_keep_their_order(device, other):
    x = torch.zeros(3).to(device)
    early = other(lambda: x + 1)
    x.add_(10)
    late = other(lambda: x * 2)
    other(lambda: x.add_(100))
    assert [y.tolist()[0] for y in (late, early, x)] == [20, 1, 110]


def test_writes_from_many_threads_all_count(device):
    total = torch.zeros(5).to(device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: total.add_(1), range(2000)))
    assert total.tolist() == [2000] * 5


def test_one_threads_error_does_not_reach_another(device, other):
    x, theirs = torch.ones(3).to(device), torch.zeros(3).to(device)
    other(lambda: theirs.add_(x[torch.tensor([9])]))
    x.add_(1)
    torch_kiln.wait_device_ops()
    assert (x.tolist(), theirs.tolist()) == ([2] * 3, [0] * 3)
    with pytest.raises(IndexError, match="index 9"):
        other(lambda: x + 1)
    assert other(lambda: (x + 1).tolist()) == [3] * 3


def test_an_ended_threads_work_runs_at_the_next_cut(device):
    results = []
    thread = threading.Thread(target=lambda: results.append(torch.ones(2, device=device) * 3))
    thread.start()
    thread.join()
    assert results[0].tolist() == [3, 3]


def test_backward_from_a_thread_that_has_recorded_nothing(device, other):
    x = torch.arange(3.0).to(device).requires_grad_()
    y, seed = (x * x).exp().log(), torch.ones(3).to(device)
    other(lambda: y.backward(seed))
    assert_same(x.grad, torch.tensor([0.0, 2, 4]))


def test_copies_under_the_gil_do_not_deadlock_with_cuts(device):
    def work(number):
        x = torch.zeros(64, device=device)
        for turn in range(200):
            x[turn % 64] = 3.0
            x = copy.deepcopy(x) if number % 2 else x + 0
            x.sum().item()
        return x.sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4), timeout=120)) == [192] * 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_start_while_work_is_pending(method, device):
    total = torch.zeros((), device=device) + 1
    data = torch.arange(8.0)
    loader = torch.utils.data.DataLoader(
        data, 2, num_workers=1, pin_memory=True, multiprocessing_context=method
    )
    for batch in loader:
        assert batch.is_pinned()
        total += batch.to(device, non_blocking=True).sum()
    assert total.item() == 29


def test_a_forked_child_runs_large_work_that_was_pending():
    run_script("""
        import os, signal
        torch.set_num_threads(2)
        x = torch.randn(600, 600).to(torch_kiln.device())
        # Kiln's parallel loops, and ATen's.
        work = lambda: (x @ x).tanh().sort().values.double().mm(x.double()).sum()
        expected, pending = work().item(), work()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            is_right = (torch.ones(2, device="kiln") + 1).sum().item() == 4
            is_right &= torch.get_num_threads() == 2
            os._exit(int(not is_right or abs(pending.item() / expected - 1) > 1e-9))
        assert os.waitpid(child, 0)[1] == 0
        assert pending.item() == expected
    """)


def test_fork_while_another_thread_is_busy():
    run_script("""
        import os, threading
        device = torch_kiln.device()
        torch.set_num_threads(1)
        def churn():
            while not done.is_set():
                (torch.ones(999, device=device) * 2).sum().item()
        # PyTorch itself is not safe to fork while a thread makes an operator's first call.
        (torch.ones(999, device=device) * 2).sum().item()
        done = threading.Event()
        threading.Thread(target=churn).start()
        statuses = []
        for _ in range(20):
            pending = torch.ones(3, device=device) + 1
            child = os.fork()
            if child == 0:
                os._exit(int(pending.sum().item() != 6))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        assert statuses == [0] * 20
    """)
