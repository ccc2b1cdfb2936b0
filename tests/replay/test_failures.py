"""Bad batches, Ctrl-C and a lack of memory leave whole steps, and recordings leave memory alone."""

import contextlib
import gc
import itertools
import random
import signal
import sys
import types
import weakref

import pytest
import torch
from torch import nn, optim

import torch_kiln
from tests.replay.twins import WARM_UP, Pair, Training, Twins, batch, mlp, pure, replays, warned
from tests.support import assert_identical, assert_same, count, on, peak_bytes, run_script
from torch_kiln._replay import kinds, library


def with_statistics():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))


def weights_and_moments(training):
    weights, moments = list(training.model.parameters()), training.optimizer.state
    return on("cpu", (weights, [each["exp_avg"] for each in moments.values()]))


class Subclass(optim.Adam):
    pass


@pytest.mark.parametrize("make_optimizer", [optim.Adam, Subclass])
@pytest.mark.parametrize("good_steps", [1, 2, 5])
def test_a_bad_batch_keeps_the_weights(good_steps, make_optimizer, device):
    twins = Twins(make_optimizer, with_statistics())
    twins.run(good_steps)
    before = weights_and_moments(twins.mine)
    bad = torch.randn(8, 4), torch.full((8,), 9)
    # In eager too, the statistics have moved by then.
    for step, inputs in ((twins.eager, bad), (twins.replayed, on(device, bad))):
        with pytest.raises(IndexError, match="Target 9 is out of bounds"):
            step(*inputs)
    assert_identical(weights_and_moments(twins.mine), before)
    assert type(twins.mine.optimizer.param_groups[0]["lr"]) is float
    # On the plain device the host's count runs ahead, so either count is right.
    states = (each.optimizer.state.values() for each in twins.both)
    for theirs, mine in zip(*states, strict=True):
        theirs["step"].copy_(mine["step"])
    twins.settle()
    twins.check_state()


def test_a_bad_batch_whose_work_is_still_pending(device):
    twins = Twins().warm_up()
    before = weights_and_moments(twins.mine)
    x, y = on(device, batch())
    with pytest.raises(IndexError, match="index 99"):
        twins.replayed(x[y + 99 - y], y)
    assert_identical(weights_and_moments(twins.mine), before)


def test_an_argument_that_holds_an_error(device):
    pair = Pair(lambda x: x + 1).warm_up()
    failed = torch.ones(5).to(device)[torch.full((5,), 9)]
    with pytest.raises(IndexError):
        torch_kiln.sync()
    with pytest.raises(IndexError, match="index 9"):
        pair.replayed(failed).cpu()
    with replays(1):
        pair.run()


def test_the_error_of_a_bad_batch_names_the_line(device):
    def function(x, rows):
        return x[rows]

    def message(function):
        with pytest.raises(IndexError) as error:
            function(*on(device, (torch.ones(3), torch.tensor([5])))).cpu()
        return str(error.value)

    pair = Pair(function, inputs=lambda: (torch.ones(3), torch.tensor([1]))).warm_up()
    assert message(pair.replayed) == message(function)


def test_an_exception_in_an_observed_call_leaves_nothing_behind(device):
    options = {"scale": 0.0}

    @pure
    def function(x, options):
        result = x * options["scale"]
        if options["scale"] == 1:
            raise KeyError("one")
        return result

    x = torch.ones(1).to(device)
    function(x, options)
    options["scale"] = 1.0
    with pytest.raises(KeyError):
        function(x, options)
    assert type(options["scale"]) is float
    assert not torch.overrides.has_torch_function((x,))
    assert [function(x, {"scale": 2.0 + turn}).item() for turn in range(5)] == [2, 3, 4, 5, 6]
    assert count("ReplayedCall") >= 2


class Counting(Training):
    """Each step adds one to every weight."""

    def __init__(self, make_optimizer, device):
        super().__init__(nn.ParameterList(torch.zeros(3) for _ in "ab"), make_optimizer, device)

    def step(self):
        self.optimizer.zero_grad()
        sum(-each.sum() for each in self.model).backward()
        self.optimizer.step()


@pytest.mark.parametrize("kind", [optim.Adam, Subclass])
def test_ctrl_c_at_any_moment_leaves_a_whole_step(kind, device):
    training = Counting(lambda each: kind(each, lr=1.0, betas=(0.5, 0.5), eps=0.0), device)
    step = pure(training.step)
    for _ in range(WARM_UP + 1):
        step()
    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    alarm = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))

    def run_until_interrupted():
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
        for _ in range(100_000):
            step()

    # Python drops an exception in a callback of the collector, and Hypothesis has one.
    gc.disable()
    try:
        for _ in range(60):
            with pytest.raises(KeyboardInterrupt):
                run_until_interrupted()
            (steps,) = {each["step"].item() for each in training.optimizer.state.values()}
            assert_same(list(training.model), [torch.full((3,), steps)] * 2)
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, alarm)
        signal.signal(signal.SIGINT, original)
    # One of them may be compared with the recording.
    before = count("ReplayedCall")
    for _ in range(WARM_UP + 2):
        step()
    assert count("ReplayedCall") > before


@contextlib.contextmanager
def interrupted_by(trace):
    """The block must let through the KeyboardInterrupt that the trace function raises."""
    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(outer)


def test_ctrl_c_at_any_line_of_an_observation_leaves_nothing_behind(device):
    training = Counting(optim.Adam, device)
    training.step()

    def interrupt_after(lines):
        def trace(frame, event, _):
            if frame.f_code.co_name not in ("run", "_listen", "_withdraw", "install", "restore"):
                return None
            if event == "line" and "_replay" in frame.f_code.co_filename and next(lines) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    for line in range(40):
        step = pure(training.step)
        step()
        with interrupted_by(interrupt_after(itertools.count(-line))):
            step()
        (group,) = training.optimizer.param_groups
        assert set(map(type, (group["lr"], group["eps"], *group["betas"]))) == {float}
        assert not torch.overrides.has_torch_function(tuple(training.model))
        assert sys.getprofile() is None
        training.step()


def test_ctrl_c_while_a_recording_is_checked_is_not_lost():
    settings = types.MappingProxyType({"scale": 2})
    pair = Pair(lambda x: x * settings["scale"]).warm_up()

    def interrupt(frame, *_):
        if frame.f_code is kinds.opener_of(types.MappingProxyType).__code__:
            raise KeyboardInterrupt

    with interrupted_by(interrupt):
        pair.run()
    with replays(1):
        pair.run()


def test_running_out_of_memory_leaves_the_state_as_it_was():
    run_script("""
        import resource, psutil, pytest
        from tests.support import count
        device = torch_kiln.device()
        first, second = torch.zeros(2, 2**12).to(device)

        @torch_kiln.compile(is_fn_pure=True)
        def function(x):
            first.add_(1)
            huge = (first + x).expand(2**12, -1).logcumsumexp(1)
            second.add_(1)
            return huge

        x, kept = torch.zeros(()).to(device), []
        for _ in range(4):
            function(x)
        limit = psutil.Process().memory_info().vms + 2**27
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        with pytest.raises(RuntimeError, match="allocate"):
            while True:
                kept.append(function(x))
        steps = 4 + len(kept)
        kept.clear()
        assert (first[0].item(), second[0].item()) == (steps, steps)
        assert function(x)[0, 0].item() == steps + 1
        assert count("ReplayedCall") == steps + 1 - 3
    """)


def allocated():
    gc.collect()
    torch_kiln.sync()
    return torch.accelerator.memory_allocated()


def test_a_model_among_the_arguments_is_not_kept_alive(device):
    function, before = pure(Training.step), allocated()
    training = Training(mlp(), optim.Adam, device)
    with replays(2):
        for _ in range(WARM_UP + 2):
            function(training, *on(device, batch()))
    parts = (training, training.model, training.model[0].weight, training.optimizer)
    references = list(map(weakref.ref, parts))
    del training, parts
    assert allocated() == before
    assert [each() for each in references] == [None] * 4
    assert function.__name__ == "step"


def test_a_model_that_was_replaced_is_not_kept_alive(device):
    twins = Twins().warm_up()
    reference = weakref.ref(twins.mine.model[0].weight)
    twins.mine.__init__(mlp(), optim.Adam, device)
    gc.collect()
    assert reference() is None


def test_a_function_that_is_dropped_frees_all(device):
    before = allocated()
    twins = Twins().warm_up()
    reference = weakref.ref(twins.mine.model)
    del twins
    assert allocated() == before
    assert reference() is None


def test_no_batch_or_result_waits_for_the_collector(device):
    function = pure(lambda x, scale: x * scale)
    gc.disable()
    try:
        for turn in range(WARM_UP + 2):
            x = torch.ones(3).to(device)
            references = weakref.ref(x), weakref.ref(function(x, turn + 0.5))
            del x
            assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_replay_needs_no_more_memory_than_a_plain_step(device):
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256), nn.Linear(256, 3))
    training, inputs = Training(model, optim.Adam, device), on(device, batch())
    step = pure(training.step)
    for _ in range(WARM_UP):
        step(*inputs)
    plain = peak_bytes(lambda: training.step(*inputs))
    with replays(1):
        assert peak_bytes(lambda: step(*inputs)) <= plain + 4096


def test_recordings_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr(library, "MAX_SPECIALIZATIONS", 4)
    pair = Pair(lambda x: x + 1)
    for size in range(2, 12):
        for _ in range(WARM_UP + 1):
            pair(torch.randn(size))
    with replays(1):
        pair(torch.randn(11))
    with replays(0):
        pair(torch.randn(2))


def test_recordings_are_bounded_in_bytes(device, monkeypatch):
    monkeypatch.setattr(library, "MAX_BYTES", 2**20)
    pair, before = Pair(lambda x: x + torch.ones(2**16).to(x.device).sum()), allocated()
    for size in range(2, 14):
        for _ in range(WARM_UP + 1):
            pair(torch.randn(size))
    assert count("ReplayedCall") >= 12
    assert allocated() - before <= 2**20


def test_shapes_that_never_return_are_not_observed_for_ever():
    pair = Pair(lambda x: x + 1)
    with warned():
        for size in range(2, 302):
            pair(torch.randn(size))
    assert count("RecordedCall") < 160
