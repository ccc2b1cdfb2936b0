"""Optimizers and schedulers work unchanged, and leave what eager would."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler, swa_utils

from tests.replay.twins import WARM_UP, Pair, Training, Twins, batch, mlp, replays, warned
from tests.support import assert_same, count

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "NAdam": {},
    "RAdam": {},
    "Adamax": {},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {},
    "RMSprop": {"momentum": 0.5},
    "Rprop": {},
    "ASGD": {},
    "Adafactor": {},
}


def maker(name, **options):
    return lambda parameters: getattr(optim, name)(parameters, **options)


def run_with(twins, make_schedule, steps, *arguments):
    schedules = [make_schedule(each.optimizer) for each in twins.both]
    for _ in range(steps):
        twins.run()
        for schedule in schedules:
            schedule.step(*arguments)
    twins.check_state()
    mine, theirs = (each.optimizer.param_groups[0]["lr"] for each in (twins.mine, twins.theirs))
    assert type(mine) is type(theirs)
    assert float(mine) == pytest.approx(float(theirs))


def one_cycle(optimizer):
    has_momentum = bool({"betas", "momentum"} & optimizer.defaults.keys())
    return lr_scheduler.OneCycleLR(optimizer, 0.02, 20, cycle_momentum=has_momentum)


def decay(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.9)


@pytest.mark.parametrize("form", ["foreach", "single"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_a_schedule(name, form):
    run_with(Twins(maker(name, **OPTIMIZERS[name], foreach=form == "foreach")), one_cycle, 14)
    # RAdam's first five steps are of another kind.
    assert count("ReplayedCall") >= (8 if name == "RAdam" else 11)


VARIANTS = {
    "Muon": maker("Muon", lr=0.001, ns_steps=1),
    "fused SGD": maker("SGD", lr=0.1, momentum=0.9, fused=True),
    "fused Adam": maker("Adam", fused=True),
    "fused AdamW": maker("AdamW", fused=True, amsgrad=True),
    "fused Adagrad": maker("Adagrad", fused=True),
    "Nesterov": maker("SGD", lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    "centered": maker("RMSprop", centered=True, weight_decay=0.1),
    "decoupled": maker("NAdam", weight_decay=0.1, decoupled_weight_decay=True),
    "tensor lr": lambda parameters: optim.Adam(parameters, torch.tensor(0.01), foreach=False),
    "tensor betas": lambda parameters: optim.Adam(
        parameters, betas=(torch.tensor(0.8), torch.tensor(0.9)), foreach=False
    ),
    "groups": lambda parameters: optim.AdamW(
        {"params": [each], "lr": 0.01 * (1 + at), "weight_decay": 0.1 * at, "name": str(at)}
        for at, each in enumerate(parameters)
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name):
    with replays(9 - WARM_UP):
        run_with(Twins(VARIANTS[name]), decay, 9)


@pytest.mark.parametrize("has_tensor_rate", [False, True], ids=["number", "tensor"])
@pytest.mark.parametrize("name", ["Adam", "NAdam", "RMSprop", "ASGD"])
def test_capturable_optimizers(name, has_tensor_rate):
    def make(parameters):
        parameters = list(parameters)
        device = parameters[0].device
        rate = torch.tensor(0.01, device=device) if has_tensor_rate else 0.01
        return getattr(optim, name)(parameters, rate, capturable=device.type != "cpu")

    with replays(9 - WARM_UP):
        run_with(Twins(make), decay, 9)


SCHEDULES = {
    "step": lambda o: lr_scheduler.StepLR(o, 5, 0.5),
    "to zero": lambda o: lr_scheduler.PolynomialLR(o, 8),
    "from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 5, 1)),
    "cosine": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.02, 3),
    "in turn": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.ConstantLR(o), decay(o)], [6]),
    "averaging": lambda o: swa_utils.SWALR(o, 0.05, anneal_epochs=6),
}


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(name, optimizer):
    run_with(Twins(maker(optimizer, **OPTIMIZERS[optimizer])), SCHEDULES[name], 12)
    # A number that first moves after the recording costs one observation.
    assert count("ReplayedCall") >= 12 - WARM_UP - 1


def test_a_rate_that_falls_on_a_plateau():
    with replays(12 - WARM_UP):
        run_with(Twins(), lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=4), 12, 1.0)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_scheduler_that_is_made_late_has_no_complaint():
    twins = Twins().warm_up()
    run_with(twins, decay, 6)
    with replays(1):
        twins.run()


def test_hyperparameters_reach_and_leave_their_special_values():
    twins = Twins(maker("SGD", lr=0.1, momentum=0.9)).warm_up()
    for change in (
        {"weight_decay": 0.1},
        {"momentum": 0.0},
        {"momentum": 0.5, "dampening": 0.5},
        {"weight_decay": 0.0, "lr": 1},
        {"maximize": True, "lr": 0.1},
    ):
        for each in twins.both:
            each.optimizer.param_groups[0].update(change)
        twins.settle()
        twins.check_state()


class Halving(optim.Adam):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(0.5)
        super().step()


class Inheriting(optim.AdamW):
    pass


class Lookahead(optim.Optimizer):
    """It counts in Python, branches on the count, and assigns `.data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})

    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        for parameter in group["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.data.clone())
            parameter.data.sub_(parameter.grad.sign(), alpha=group["lr"] / group["steps"])
            if group["steps"] % 5 == 0:
                parameter.data = slow.lerp_(parameter.data, 0.5).clone()


@pytest.mark.parametrize("kind", [Halving, Inheriting, Lookahead])
def test_subclasses(kind):
    run_with(Twins(kind), decay, 12)
    assert count("ReplayedCall") >= 12 - WARM_UP - (kind is Lookahead)


def test_work_after_the_step_of_a_subclass_sees_the_new_weights():
    class Reporting(Training):
        def step(self, x, y):
            return super().step(x, y), self.model[0].weight.detach().sum()

    with warned():
        twins = Twins(Lookahead, kind=Reporting)
        twins.run(12)
    twins.check_state()
    assert count("ReplayedCall") > 0


def test_the_hooks_of_a_step_run_each_time():
    twins, seen = Twins().warm_up(), []
    twins.mine.optimizer.register_step_post_hook(lambda *_: seen.append(None))
    twins.settle()
    assert len(seen) == WARM_UP + 3
    twins.check_state()


class WithClosure(Training):
    def step(self, x, y):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(x, y)
            loss.backward()
            return loss

        return self.optimizer.step(closure).detach()


def test_a_closure_for_an_ordinary_optimizer():
    twins = Twins(kind=WithClosure)
    with replays(9 - WARM_UP):
        run_with(twins, decay, 9)


def test_lbfgs_decides_on_the_host_and_is_right():
    twins = Twins(maker("LBFGS", lr=0.1, max_iter=2), mlp().double(), WithClosure)
    twins.inputs = lambda: (torch.randn(8, 4).double(), batch()[1])
    with warned() as texts, replays(0):
        twins.run(7)
    assert_same(twins.mine.model.state_dict(), twins.theirs.model.state_dict())
    assert len(texts) == 1


def test_sparse_adam_is_right():
    class Sparse(Training):
        def step(self, tokens):
            self.optimizer.zero_grad()
            loss = self.model(tokens).square().sum()
            loss.backward()
            self.optimizer.step()
            return loss.detach()

    twins = Twins(maker("SparseAdam"), nn.Embedding(9, 3, sparse=True), Sparse)
    with warned():
        for _ in range(7):
            twins(torch.randint(9, (4,)))
    assert_same(twins.mine.state()[:2], twins.theirs.state()[:2])


def test_two_optimizers_in_one_step():
    class Adversarial(Training):
        def __init__(self, model, make_optimizer, device):
            super().__init__(model, lambda _: None, device)
            self.optimizer, self.other = (make_optimizer(each.parameters()) for each in self.model)

        def step(self, x, _):
            generator, critic = self.model
            fake = generator(x)
            self.other.zero_grad()
            (critic(fake.detach()) - critic(x)).mean().backward()
            self.other.step()
            self.optimizer.zero_grad()
            critic.requires_grad_(False)
            loss = functional.softplus(-critic(fake)).mean()
            loss.backward()
            critic.requires_grad_(True)
            self.optimizer.step()
            return loss

    twins = Twins(model=nn.Sequential(nn.Linear(4, 4), mlp()), kind=Adversarial).warm_up()
    twins.check_state()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_add_up_over_calls_and_the_step_is_outside(set_to_none):
    class Accumulating(Training):
        def step(self, x, y):
            self.loss(x, y).backward()

    twins = Twins(kind=Accumulating)
    for turn in range(5):
        with replays(3) if turn == 4 else warned():
            twins.run(3)
        twins.check_state()
        for each in twins.both:
            each.optimizer.step()
            each.optimizer.zero_grad(set_to_none)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_are_cleared_after_the_step(set_to_none):
    class Clearing(Training):
        def step(self, x, y):
            self.loss(x, y).backward()
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none)

    Twins(kind=Clearing).warm_up().check_state()


def test_only_the_optimizers_step_is_replayed():
    twins = Twins()
    steps = Pair(twins.theirs.optimizer.step, twins.mine.optimizer.step)
    with replays(8 - WARM_UP):
        for _ in range(8):
            x, y = batch()
            for each in twins.both:
                each.optimizer.zero_grad()
                each.loss(x.to(each.device), y.to(each.device)).backward()
            steps()
    twins.check_state()


def test_steps_outside_the_function_count_too():
    twins = Twins().warm_up()
    with replays(3):
        for _ in range(3):
            twins.change(lambda each: each.step(*(x.to(each.device) for x in batch())))
            twins.run()
    twins.check_state()


def test_a_scheduler_that_is_stepped_inside_is_right():
    class Scheduled(Training):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.schedule = one_cycle(self.optimizer)

        def step(self, x, y):
            loss = super().step(x, y)
            self.schedule.step()
            return loss

    twins = Twins(kind=Scheduled)
    with warned():
        twins.run(10)
    twins.check_state()
    assert twins.mine.schedule.state_dict() == twins.theirs.schedule.state_dict()


def test_a_rate_among_the_arguments():
    class Rated(Training):
        def step(self, x, y, rate):
            self.optimizer.param_groups[0]["lr"] = rate
            return super().step(x, y)

    twins = Twins(optim.AdamW, kind=Rated)
    with replays(9 - WARM_UP):
        for turn in range(9):
            twins(*batch(), 0.01 / (1 + turn))
            assert twins.mine.optimizer.param_groups[0]["lr"] == 0.01 / (1 + turn)
    twins.check_state()
