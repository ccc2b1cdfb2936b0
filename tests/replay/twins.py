"""One program twice: in eager on the CPU, and replayed on the device."""

import contextlib
import copy
import inspect
import warnings

import torch
from torch import nn, optim
from torch.nn import functional

import torch_kiln
from tests.support import assert_same, count, on

# The first replay is the call after these.
WARM_UP = 3
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def pure(function):
    return torch_kiln.compile(function, is_fn_pure=True)


@contextlib.contextmanager
def replays(number):
    before = count("ReplayedCall")
    yield
    assert count("ReplayedCall") - before == number


@contextlib.contextmanager
def warned():
    """Yields a list, which has the texts of the block's warnings afterwards."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch_kiln.ReplayWarning)
        yield texts
    texts += (str(each.message) for each in caught if each.category is torch_kiln.ReplayWarning)


def line_with(text, function):
    """As messages name it."""
    lines, first = inspect.getsourcelines(function)
    offset = next(at for at, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{first + offset}"


def vector():
    return (torch.randn(5),)


def batch(rows=8):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


class Pair:
    """Calls a function on the CPU, and its twin on the device, which may be the same function."""

    def __init__(self, function, twin=None, inputs=vector, **tolerances):
        self.eager, self.replayed = function, pure(twin or function)
        self.inputs = inputs
        self.tolerances = tolerances

    def __call__(self, *args, **kwargs):
        my_args, my_kwargs = on(torch_kiln.device(), (args, kwargs))
        expected = self.eager(*args, **kwargs)
        actual = self.replayed(*my_args, **my_kwargs)
        assert_same(actual, expected, **self.tolerances)
        return actual

    def run(self, times=1):
        for _ in range(times):
            self(*self.inputs())

    def warm_up(self):
        self.run(WARM_UP)
        with replays(2):
            self.run(2)
        return self

    def settle(self):
        """After a change, every call is right, and replays begin again."""
        self.run(WARM_UP + 2)
        with replays(1):
            self.run()


def pair_of(make, **options):
    """`make` takes a device, and returns a function with state of its own."""
    state = torch.get_rng_state()
    function = make("cpu")
    torch.set_rng_state(state)
    return Pair(function, make(torch_kiln.device()), **options)


def mlp():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))


class Training:
    def __init__(self, model, make_optimizer, device):
        self.model = copy.deepcopy(model).to(device)
        self.optimizer = make_optimizer(self.model.parameters())
        self.device = device

    def loss(self, x, y):
        return functional.cross_entropy(self.model(x), y)

    def step(self, *inputs):
        self.optimizer.zero_grad()
        loss = self.loss(*inputs)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss.detach()

    def state(self):
        gradients = [each.grad for each in self.model.parameters()]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], gradients


class Twins(Pair):
    """Two trainings."""

    def __init__(
        self, make_optimizer=optim.Adam, model=None, kind=Training, inputs=batch, **tolerances
    ):
        model = mlp() if model is None else model
        self.both = [kind(model, make_optimizer, each) for each in ("cpu", torch_kiln.device())]
        self.theirs, self.mine = self.both
        super().__init__(self.theirs.step, self.mine.step, inputs, **CLOSE | tolerances)

    def change(self, change):
        """Both get the same random numbers."""
        state = torch.get_rng_state()
        for each in self.both:
            torch.set_rng_state(state)
            change(each)

    def check_state(self):
        assert_same(self.mine.state(), self.theirs.state(), **self.tolerances)
