"""On the plain device a stock optimizer's step is replayed unasked, so nothing may show it."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import torch_kiln
from tests.replay.test_changes import OF_STRUCTURE, OF_VALUES, with_statistics
from tests.replay.test_optimizers import OPTIMIZERS, SCHEDULES, VARIANTS, maker, one_cycle, run_with
from tests.replay.twins import Training, Twins, batch, mlp, pure
from tests.support import assert_identical, count, on
from torch_kiln._replay import optimizers, updates

WARM_UP = 10


@pytest.fixture(autouse=True)
def _observed_at_once(request, monkeypatch):
    """Most tests need not wait for the steps that a short program is spared."""
    if "waits" not in request.node.name:
        monkeypatch.setattr(updates, "_FIRST_OBSERVED_STEP", 1)


class Plain(Twins):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.replayed = self.mine.step

    def settle(self):
        self.run(4)
        before = count("ReplayedUpdate")
        self.run()
        assert count("ReplayedUpdate") == before + 1
        self.check_state()
        return self


def test_it_waits_and_then_runs_the_same_graph_with_the_same_bits(device, monkeypatch):
    def train():
        torch.manual_seed(0)
        training = Training(mlp(), optim.AdamW, device)
        schedule = one_cycle(training.optimizer)
        with torch_kiln.explain() as explanation:
            for _ in range(WARM_UP + 4):
                training.step(*on(device, batch()))
                schedule.step()
        assert explanation.calls == []
        return on("cpu", training.state()), [(cut.cause, cut.graph) for cut in explanation.cuts]

    state, cuts = train()
    assert (count("ReplayedUpdate"), count("ReplayedCall")) == (4, 0)
    monkeypatch.setattr(optimizers, "FOLLOWED", set())
    plain_state, plain_cuts = train()
    assert_identical(state, plain_state)
    assert cuts[-8:] == plain_cuts[-8:]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_a_schedule(name):
    run_with(Plain(maker(name, **OPTIMIZERS[name])), one_cycle, 10)
    assert (count("ReplayedUpdate") >= 3) == (getattr(optim, name) in optimizers.FOLLOWED)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name):
    run_with(Plain(VARIANTS[name]), SCHEDULES["step"], 7)
    assert (count("ReplayedUpdate") >= 3) == ("tensor" not in name)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(name):
    run_with(Plain(optim.AdamW), SCHEDULES[name], 11)
    assert count("ReplayedUpdate") >= 6


def moments(it):
    return it.optimizer.state[it.model[0].weight]


def setting(**values):
    return lambda it: it.optimizer.param_groups[0].update(values)


def with_a_hook_that_drops_a_gradient(it):
    it.model[0].weight.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))


EDITS = {
    "rate": setting(lr=0.05),
    "no rate": setting(lr=0),
    "decay": setting(weight_decay=0.5),
    "betas in a list": setting(betas=[0.0, 0.5]),
    "maximize": setting(maximize=True),
    "single": setting(foreach=False),
    "unknown key": setting(label="late"),
    "count filled": lambda it: moments(it)["step"].fill_(100),
    "count replaced": lambda it: moments(it).update(step=torch.tensor(50.0)),
    "moment zeroed": lambda it: moments(it)["exp_avg"].zero_(),
    "moment replaced": lambda it: moments(it).update(exp_avg=moments(it)["exp_avg"].T.clone()),
    "state deleted": lambda it: it.optimizer.state.pop(it.model[0].weight),
    "parameters reversed": lambda it: it.optimizer.param_groups[0]["params"].reverse(),
    "parameter removed": lambda it: it.optimizer.state.pop(
        it.optimizer.param_groups[0]["params"].pop()
    ),
    "no gradient": with_a_hook_that_drops_a_gradient,
    "hook that was removed": lambda it: it.optimizer.register_step_pre_hook(print).remove(),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_of_the_optimizer(name):
    twins = Plain(model=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))).settle()
    twins.change(EDITS[name])
    twins.settle()


@pytest.mark.parametrize(
    "name",
    ["load", "data", "flat", "optimizer", "freeze", "transposed data", "shared data", "layer"],
)
def test_changes_of_the_model(name):
    twins = Plain(maker("SGD", lr=0.1, momentum=0.9), with_statistics()).settle()
    twins.change((OF_VALUES | OF_STRUCTURE)[name])
    twins.settle()


def test_a_parameter_gets_its_first_gradient_late():
    twins = Plain(maker("Adam", lr=0.1))
    for is_trained in (False, True):
        for each in twins.both:
            each.model[0].requires_grad_(is_trained)
        twins.settle()


def test_two_parameters_share_a_count():
    twins = Plain(maker("Adam", foreach=True)).settle()
    for each in twins.both:
        first, second = each.optimizer.state.values()
        second["step"] = first["step"]
    twins.run(6)
    twins.check_state()


def test_a_count_is_a_view_of_a_shared_tensor():
    twins = Plain(maker("Adam", foreach=True)).settle()
    for each in twins.both:
        shared = torch.tensor([5.0])
        for state in each.optimizer.state.values():
            state["step"] = shared[0]
    twins.run(4)
    twins.check_state()


def test_gradients_come_and_go():
    class Choosing(Training):
        def loss(self, x, y, is_whole):
            hidden = self.model[0](x)
            return super().loss(x, y) if is_whole else hidden.square().mean()

    twins = Plain(kind=Choosing)
    for turn in range(15):
        twins(*batch(), turn % 3 == 0)
    twins.check_state()
    assert count("ReplayedUpdate") >= 8


def test_a_step_without_any_gradient_does_nothing():
    twins = Plain().settle()
    for each in twins.both:
        each.optimizer.zero_grad()
        for _ in range(4):
            each.optimizer.step()
    twins.settle()


@pytest.mark.parametrize("kind", ["pre", "post", "global"])
def test_a_hook_that_comes_late_runs_each_time(kind):
    twins, seen = Plain().settle(), []
    register = {
        "pre": twins.mine.optimizer.register_step_pre_hook,
        "post": twins.mine.optimizer.register_step_post_hook,
        "global": register_optimizer_step_post_hook,
    }[kind]
    with register(lambda optimizer, *_: seen.append(optimizer)):
        twins.run(5)
    assert seen.count(twins.mine.optimizer) == 5
    twins.settle()


@pytest.mark.parametrize("is_late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize(
    "place",
    [(optim.Adam, "_init_group"), (sys.modules["torch.optim.adam"], "adam")],
    ids=["method", "function"],
)
def test_a_patch_of_pytorch_runs_each_time(place, is_late, monkeypatch):
    twins, seen = Plain(), []
    if is_late:
        twins.settle()
    original = getattr(*place)

    def patched(*args, **kwargs):
        seen.append(None)
        return original(*args, **kwargs)

    monkeypatch.setattr(*place, patched)
    twins.run(6)
    assert len(seen) == 2 * 6


def test_a_mode_sees_the_step():
    class Counting(TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
            self.seen += "sqrt" in str(function)
            return function(*args, **kwargs or {})

    twins = Plain().settle()
    with Counting() as mode:
        for _ in range(5):
            before = mode.seen
            twins.mine.optimizer.step()
            assert mode.seen > before


def test_autograd_notices_the_write(device):
    twins = Plain().settle()
    loss, before = twins.mine.loss(*on(device, batch())), count("ReplayedUpdate")
    twins.mine.optimizer.step()
    assert count("ReplayedUpdate") == before + 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_batch_keeps_the_weights(device):
    twins = Plain().settle()
    before = on("cpu", twins.mine.model.state_dict())
    x, y = on(device, batch())
    with pytest.raises(IndexError, match="Target 9 is out of bounds"):
        twins.mine.step(x, torch.full_like(y, 9))
    assert_identical(twins.mine.model.state_dict(), before)
    # The count of steps is the host's, and has run ahead.
    for state in twins.theirs.optimizer.state.values():
        state["step"] += 1
    twins.settle()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)
def test_a_copy_goes_its_own_way(clone):
    twins = Plain().settle()
    old = twins.mine.model, twins.mine.optimizer
    before = on("cpu", (old[0].state_dict(), old[1].state_dict()["state"]))
    for each in twins.both:
        each.model, each.optimizer = clone((each.model, each.optimizer))
    twins.settle()
    assert_identical((old[0].state_dict(), old[1].state_dict()["state"]), before)


def test_steps_take_turns_with_a_pure_function():
    twins = Plain().settle()
    steps = pure(twins.mine.step), twins.mine.step
    for twins.replayed in steps * 5:
        twins.run()
    twins.check_state()
    assert count("ReplayedCall") >= 2


def test_an_optimizer_on_the_cpu_is_left_alone():
    training = Training(mlp(), optim.Adam, "cpu")
    for _ in range(WARM_UP):
        training.step(*batch())
    assert count("RecordedUpdate") == 0


def test_no_optimizer_is_kept_alive():
    twins = Plain(optim.AdamW).settle()
    run_with(twins, one_cycle, 4)
    references = weakref.ref(twins.mine.optimizer), weakref.ref(twins.mine.model[0].weight)
    del twins
    gc.collect()
    assert [each() for each in references] == [None, None]
