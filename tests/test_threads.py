"""Threads, forks and data loaders."""

import contextlib
import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_kiln
from tests.support import assert_same, count, fusion, run_script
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
        for iteration in range(200):
            x[iteration % 64] = 3.0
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


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


FROM_INTEGERS = {
    "quotient": lambda x: x / x.flip(0),
    "by a number": lambda x: x / 3,
    "times a real": lambda x: x * 0.1,
    "compared with a real": lambda x: x + 2**24 > 2**24 + 0.5,
    "power": lambda x: x**0.5,
    "base": lambda x: 1.1**x,
    "sin": torch.sin,
    "reciprocal": torch.reciprocal,
    "atan2": lambda x: torch.atan2(x, x.flip(0)),
    "where": lambda x: torch.where(x > 2, x, 0.1),
    "clamp": lambda x: x.clamp(min=2.1),
    "logsumexp": lambda x: x.logsumexp(0),
    "lgamma": torch.lgamma,
    "bessel": torch.special.i0e,
    "xlogy": lambda x: torch.xlogy(x, 3),
    "ldexp": lambda x: torch.ldexp(x, -x),
    "angle": lambda x: (-x).angle(),
    "degrees": torch.rad2deg,
    "of truths": lambda x: (x > 2).exp(),
    "complex": lambda x: x * 0.1j,
    "list": lambda x: torch._foreach_div([x, x + 1], 3),
    "into a wider one": lambda x: torch.div(x, 3, out=x.new_empty(5, dtype=torch.float64)),
    "arange": lambda x: torch.arange(0.1, 0.5, 0.1, device=x.device),
    "linspace": lambda x: torch.linspace(0, 1, 7, device=x.device),
    "full": lambda x: torch.full((2,), 0.1, device=x.device),
    "eye": lambda x: torch.eye(2, device=x.device) / 3,
    "window": lambda x: torch.hann_window(5, device=x.device),
}


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize(
    ("recorded", "cut"), [(torch.float64, torch.float32), (torch.float32, torch.float64)]
)
@pytest.mark.parametrize("name", FROM_INTEGERS)
def test_the_default_dtype_of_the_call_counts_and_not_the_cuts(
    name, recorded, cut, is_fused, device
):
    x = torch.arange(1, 6)
    with fusion(is_fused):
        with default_dtype(recorded):
            expected, actual = FROM_INTEGERS[name](x), FROM_INTEGERS[name](x.to(device))
        with default_dtype(cut):
            torch_kiln.sync()
            assert torch.get_default_dtype() is cut
    # A result in float64 that went through float32 is far outside this.
    assert_same(actual, expected, rtol=4 * torch.finfo(recorded).eps, atol=0)


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "unfused"])
def test_a_cut_does_not_change_the_default_dtype_under_another_thread(is_fused, device):
    x = torch.arange(1, 200_001).to(device)
    seen = set()
    with fusion(is_fused), ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            with default_dtype(torch.float64):
                results = pool.submit(lambda: [x.lgamma(), x / 3, x.sin()]).result(timeout=60)
            cut = pool.submit(torch_kiln.sync)
            seen.add(torch.get_default_dtype())
            while not cut.done():
                seen.add(torch.get_default_dtype())
            cut.result()
    assert seen == {torch.float32}
    assert_same(results[1], x.cpu().double() / 3, rtol=1e-15, atol=0)


def at_once(work, threads=4):
    """The threads switch far more often than usual."""
    barrier, interval = threading.Barrier(threads), sys.getswitchinterval()

    def run(number):
        barrier.wait(timeout=60)
        return work(number)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(run, range(threads), timeout=120))
    finally:
        sys.setswitchinterval(interval)


WRAPPERS = {
    "plain": lambda function: function,
    "compiled": torch_kiln.compile,
    "replayed": torch_kiln.compile(is_fn_pure=True),
}


@pytest.mark.usefixtures("empty_caches")
@pytest.mark.parametrize("name", WRAPPERS)
def test_threads_serve_one_function_at_once(name, device):
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).requires_grad_(False)
    moved = copy.deepcopy(model).to(device)
    function = WRAPPERS[name](lambda x, scale: (moved(x) * scale).softmax(-1).sort().values)
    # A draw on the CPU while another thread records would look like the function's own.
    inputs = [[torch.randn(rows, 16) for _ in range(80)] for rows in (3, 4)]

    def serve(number):
        for iteration in range(80):
            x, scale = inputs[number % 2][iteration], number + iteration / 80
            assert_same(function(x.to(device), scale), (model(x) * scale).softmax(-1).sort().values)

    at_once(serve)
    # While one thread records, the others may finish without replays.
    at_once(lambda _: [serve(number) for number in range(2)], threads=1)
    at_once(serve)
    assert (count("ReplayedCall") >= 256) == (name == "replayed")


@pytest.mark.parametrize("name", WRAPPERS)
def test_threads_train_their_own_models_with_one_function(name, device):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def train(model, function, batches):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for x in batches:
            function(model, optimizer, x)
            schedule.step()
        return model.state_dict()

    function, models = WRAPPERS[name](step), [nn.Linear(4, 3) for _ in range(4)]
    batches = torch.randn(4, 20, 8, 4)
    first = copy.deepcopy(models[0]).to(device), function, batches[0].to(device)
    at_once(lambda _: train(*first), threads=1)
    moved = [
        (copy.deepcopy(each).to(device), x.to(device))
        for each, x in zip(models, batches, strict=True)
    ]
    before = count("ReplayedCall") + count("ReplayedUpdate")
    actual = at_once(lambda number: train(moved[number][0], function, moved[number][1]))
    assert count("ReplayedCall") + count("ReplayedUpdate") - before >= 4 * 8
    assert_same(actual, [train(each, step, x) for each, x in zip(models, batches, strict=True)])


@pytest.mark.parametrize("name", WRAPPERS)
def test_writes_by_one_function_on_many_threads_all_count(name, device):
    totals = [torch.zeros(1000).to(device) for _ in range(2)]

    @WRAPPERS[name]
    def function(amount):
        for total in totals:
            total.add_(amount)

    at_once(lambda _: [function(amount) for amount in (1, 2, 3, -6)], threads=1)
    at_once(lambda number: [function(number + 1) for _ in range(200)])
    assert_same(totals, [torch.full((1000,), 2000.0)] * 2)
    # While one thread compares a call with the recording, the others do not wait.
    assert (count("ReplayedCall") >= 256) == (name == "replayed")


def test_threads_that_replay_draw_other_numbers(device):
    function, x = WRAPPERS["replayed"](torch.rand_like), torch.zeros(4).to(device)
    at_once(lambda _: [function(x) for _ in range(3)], threads=1)
    draws = at_once(lambda _: [tuple(function(x).tolist()) for _ in range(50)])
    assert len(set().union(*draws)) == count("ReplayedCall") == 200


def test_one_threads_bad_batch_does_not_reach_the_others_replays(device):
    table = torch.arange(5.0).to(device)
    function = WRAPPERS["replayed"](lambda rows: table[rows] * 2)
    at_once(lambda _: [function(torch.tensor([1]).to(device)) for _ in range(3)], threads=1)

    def serve(number):
        for _ in range(50):
            if number == 0:
                with pytest.raises(IndexError, match="index 9"):
                    function(torch.tensor([9]).to(device)).item()
            else:
                assert function(torch.tensor([number]).to(device)).item() == 2 * number

    at_once(serve)
    assert count("ReplayedCall") == 150
