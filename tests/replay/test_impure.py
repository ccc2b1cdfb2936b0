"""A function that breaks its promise is still right, and the message names the user's line."""

import itertools
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torch_kiln
from tests.replay.twins import WARM_UP, Pair, line_with, pair_of, pure, replays, warned
from tests.support import assert_same, count


def a_number_in_a_closure(device):
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls  # here

    return function


def a_number_in_an_attribute(device):
    state = types.SimpleNamespace(scale=1.0)

    def function(x):
        state.scale *= 0.9
        return x * state.scale  # here

    return function


def a_branch_that_is_rare(device):
    state = {"calls": 0}

    def function(x):
        state["calls"] += 1
        if state["calls"] % 7 == 0:  # here
            return -x
        return x + 1

    return function


def a_branch_on_data(device):
    def function(x):
        if x.sum() > 0:  # here
            return x.sin()
        return x.cos()

    return function


def a_loop_on_data(device):
    def function(x):
        while x.abs().max() < 4:  # here
            x = x * 2
        return x + 1

    return function


def a_branch_after_a_write(device):
    total = torch.zeros(5).to(device)

    def function(x):
        total.add_(x)
        return total * 2 if total[0] > 0 else total * 3  # here

    return function


def an_item(device):
    def function(x):
        return x / x.norm().item()  # here

    return function


def a_list(device):
    def function(x):
        return x * x.tolist()[0]  # here

    return function


def a_size_from_data(device):
    def function(x):
        return x[x > 0].sum()  # here

    return function


def a_log_of_tensors(device):
    log = []

    def function(x):
        log.append(x * 2)  # here
        return x + 1

    return function


def a_history(device):
    history = []

    def function(x):
        history.append(x * 2)
        return sum(history)  # here

    return function


def an_iterator(device):
    numbers = itertools.count()

    def function(x):
        return x * next(numbers)  # here

    return function


def a_generator_of_python(device):
    generator = random.Random(0)

    def function(x):
        return x * 2 if generator.random() < 0.9 else -x  # here

    return function


def a_generator_of_numpy(device):
    generator = np.random.default_rng(0)

    def function(x):
        return x * generator.random()  # here

    return function


def a_count_on_the_cpu(device):
    calls = torch.zeros(())

    def function(x):
        calls.add_(1)  # here
        return x * 2 if calls < 8 else x * 3

    return function


def a_flag_that_flips(device):
    state = types.SimpleNamespace(is_odd=False)

    def function(x):
        state.is_odd = not state.is_odd
        return x * 2 if state.is_odd else x.sin()

    return function


IMPURE = (
    a_number_in_a_closure,
    a_number_in_an_attribute,
    a_branch_that_is_rare,
    a_branch_on_data,
    a_loop_on_data,
    a_branch_after_a_write,
    an_item,
    a_list,
    a_size_from_data,
    a_log_of_tensors,
    a_history,
    an_iterator,
    a_generator_of_python,
    a_generator_of_numpy,
    a_count_on_the_cpu,
)


@pytest.mark.parametrize("make", IMPURE)
def test_it_is_right_and_the_line_is_named(make):
    with warned() as texts, torch_kiln.explain() as explanation:
        pair_of(make).run(24)
    line = line_with("# here", make)
    assert any(text.endswith(line) for text in texts), texts
    assert len(texts) <= 2
    assert line in {call.line for call in explanation.calls if not call.is_replayed}


def test_a_state_that_comes_round_is_replayed():
    with warned():
        pair = pair_of(a_flag_that_flips)
        pair.run(8)
    with replays(4):
        pair.run(4)


def test_both_sides_of_a_branch_on_data_are_replayed():
    pair = pair_of(a_branch_on_data)
    with warned():
        pair.run(16)
    with replays(4):
        for sign in (1, -1, -1, 1):
            pair(sign * torch.rand(5))


def test_a_number_that_the_loop_moves():
    def function(x):
        return x * temperature  # here

    pair = Pair(function)
    with warned() as texts:
        for temperature in [1.0] * 6 + [0.9**turn for turn in range(6)]:  # noqa: B007
            pair.run()
    (text,) = texts
    assert "temperature" in text
    assert text.endswith(line_with("# here", function))


@pytest.mark.parametrize(
    "draw",
    [random.random, np.random.rand, lambda: torch.rand(()).item()],
    ids=["python", "numpy", "torch"],
)
def test_layers_are_dropped_by_the_hosts_generator(draw, device):
    def function(x):
        return x * 2 if draw() < 0.9 else x

    def results(function):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(3)
        return [function(torch.ones(1).to(device)).item() for _ in range(40)]

    with warned() as texts, replays(0):
        assert results(pure(function)) == results(function)
    assert "random" in texts[0] or "something else each time" in texts[0]


def test_a_clock(device):
    def function(x):
        return x + time.monotonic_ns()  # here

    replayed, x = pure(function), torch.zeros((), dtype=torch.int64).to(device)
    with warned() as texts, replays(0):
        assert len({replayed(x).item() for _ in range(12)}) == 12
    assert texts[0].endswith(line_with("# here", function))


def test_what_no_guard_can_see_is_found_by_a_later_check(device, tmp_path):
    (path := tmp_path / "scale").write_text("2")

    def function(x):
        return x * int(path.read_text())  # here

    replayed, x = pure(function), torch.ones(1).to(device)
    with replays(3):
        assert [replayed(x).item() for _ in range(WARM_UP + 3)] == [2] * (WARM_UP + 3)
    path.write_text("3")
    with pytest.raises(RuntimeError, match="is not pure") as error:
        [replayed(x) for _ in range(300)]
    assert line_with("# here", function) in str(error.value)
    assert replayed(x).item() == 3


def test_a_count_of_calls_shows_that_no_python_runs():
    state = types.SimpleNamespace(steps=0, rows=0)

    def function(x):
        state.steps += 1
        state.rows += len(x)
        return x + 1

    replayed = pure(function)
    with warned():
        for _ in range(10):
            replayed(torch.ones(3).to("kiln"))
    assert state.steps == 10 - count("ReplayedCall") <= WARM_UP + 1
    assert state.rows == 3 * state.steps


def test_an_assertion_on_data_still_fails(device):
    @pure
    def function(x):
        if not x.isfinite().all():
            raise ValueError("not finite")
        return x * 2

    with replays(2):
        for _ in range(WARM_UP + 2):
            function(torch.ones(2).to(device))
    with pytest.raises(ValueError, match="not finite"):
        function(torch.full((2,), torch.nan).to(device))
    with replays(1):
        assert function(torch.ones(2).to(device)).tolist() == [2, 2]


def test_explain_tells_each_call_and_what_changed(device):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.ReLU())
    function, x = (
        torch_kiln.compile(model, name="policy", is_fn_pure=True),
        torch.ones(2).to(device),
    )
    with torch_kiln.explain() as explanation:
        for _ in range(WARM_UP + 2):
            function(x)
        function(torch.ones(3).to(device))
        model.eval()
        assert_same(function(x), torch.ones(2))
    calls = explanation.calls
    assert [call.is_replayed for call in calls] == [False] * WARM_UP + [True, True, False, False]
    assert {call.function for call in calls} == {"policy"}
    assert all(bool(call.cause) != call.is_replayed for call in calls)
    assert "args[0]" in calls[-2].cause
    assert "training" in calls[-1].cause
    assert "policy, 2 calls replayed" in str(explanation)
    assert count("ReplayedCall") == 2


def test_explain_does_not_call_a_failed_observation_replayed(device):
    function = pure(lambda x: x.view(7))
    with torch_kiln.explain() as explanation, pytest.raises(RuntimeError, match="invalid"):
        function(torch.ones(2).to(device))
    assert not any(call.is_replayed for call in explanation.calls)


def test_a_stock_module_is_named_by_the_line_that_compiled_it(device):
    def compiled():
        return torch_kiln.compile(torch.nn.Linear(2, 2).to(device), is_fn_pure=True)

    function = compiled()
    with warned() as texts:
        for _ in range(WARM_UP):
            function(torch.ones(2).to(device))
    (text,) = texts
    assert text.endswith("awaits a backward pass, at " + line_with("Linear", compiled))


def test_work_on_other_threads_runs_each_time(device):
    total = torch.zeros(1).to(device)

    def with_a_thread(x):
        thread = threading.Thread(target=total.add_, args=[1])
        thread.start()
        thread.join()
        return x + total

    with ThreadPoolExecutor(1) as pool, warned() as texts, replays(0):
        first, second = pure(with_a_thread), pure(lambda x: (pool.submit(x.neg).result(), x + 1))
        for turn in range(6):
            x = torch.full((1,), float(turn)).to(device)
            assert (first(x).item(), second(x)[0].item()) == (2 * turn + 1, -turn)
    assert ["thread" in text for text in texts] == [True, True]


def test_a_mode_that_the_function_leaves_changed(device):
    function = pure(lambda x: (x + 1, torch.set_grad_enabled(False))[0])
    with warned(), replays(0):
        for _ in range(6):
            with torch.enable_grad():
                assert function(torch.ones(1).to(device)).item() == 2
                assert not torch.is_grad_enabled()


def test_a_result_with_an_attribute(device):
    @pure
    def function(x):
        result = x + 1
        result.unit = "metre"
        return result

    with warned(), replays(0):
        assert {function(torch.ones(1).to(device)).unit for _ in range(6)} == {"metre"}


def test_a_block_cannot_be_pure():
    with pytest.raises(TypeError, match="needs a function"), torch_kiln.compile(is_fn_pure=True):
        pass


def test_a_log_of_shapes_shows_that_no_python_runs(device):
    log = []

    @pure
    def function(x):
        log.append(x.shape)
        return x + 1

    for _ in range(6):
        function(torch.ones(2).to(device))
    assert (len(log), count("ReplayedCall")) == (WARM_UP, 6 - WARM_UP)
