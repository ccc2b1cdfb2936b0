"""Functions that were promised to be pure, against the same programs in eager."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import torch_kiln
from tests.support import assert_same, count, on

pytestmark = pytest.mark.filterwarnings("error::torch_kiln.ReplayWarning")


def pure(function):
    return torch_kiln.compile(function, is_fn_pure=True)


def batch(rows=8):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


class Training:
    def __init__(self, model, make_optimizer, device):
        self.model = copy.deepcopy(model).to(device)
        self.optimizer = make_optimizer(self.model.parameters())
        self.device = device
        self.step = self.train if device == "cpu" else pure(self.train)

    def train(self, x, y):
        self.optimizer.zero_grad()
        loss = functional.cross_entropy(self.model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss.detach()

    def state(self):
        gradients = [each.grad for each in self.model.parameters()]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], gradients


class Twins:
    """One training in eager and one replayed."""

    def __init__(self, device, make_optimizer=optim.Adam, model=None):
        model = model or nn.Sequential(
            nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False)
        )
        self.both = [Training(model, make_optimizer, each) for each in ("cpu", device)]

    def step(self, times=1, rows=8):
        for _ in range(times):
            inputs = batch(rows)
            expected, actual = (each.step(*on(each.device, inputs)) for each in self.both)
            assert_same(actual, expected)

    def check_state(self):
        assert_same(self.both[1].state(), self.both[0].state(), rtol=1e-4, atol=1e-5)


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


@pytest.mark.parametrize("form", ["foreach", "single"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_a_schedule(device, name, form):
    options = OPTIMIZERS[name] | {"foreach": form == "foreach"}
    twins = Twins(device, lambda parameters: getattr(optim, name)(parameters, **options))
    defaults = twins.both[0].optimizer.defaults
    schedules = [
        optim.lr_scheduler.OneCycleLR(
            each.optimizer, 0.02, 30, cycle_momentum=bool({"betas", "momentum"} & defaults.keys())
        )
        for each in twins.both
    ]
    for _ in range(24):
        twins.step()
        for schedule in schedules:
            schedule.step()
    twins.check_state()
    assert count("ReplayedCall") >= (18 if name == "RAdam" else 21)


def test_a_number_among_the_arguments_moves(device):
    def function(x, scale, shift):
        return (x * scale + shift / 2).clamp(max=scale), scale + 1

    replayed = pure(function)
    x = torch.randn(5)
    for turn, scale in enumerate([0.3, 0.4, 0.7, 1.0, 0.0, -2.0, 2.0, 0.5]):
        assert_same(replayed(x.to(device), scale, turn), function(x, scale, turn))
    assert count("ReplayedCall") == 5


def test_shapes_take_turns(device):
    twins = Twins(device)
    twins.step(4)
    compiled = count("KernelCompile")
    for rows in [5, 8, 11] * 5:
        twins.step(rows=rows)
    twins.check_state()
    assert count("RecordedCall") == 7
    assert count("KernelCompile") == compiled
