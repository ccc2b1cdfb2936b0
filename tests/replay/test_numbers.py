"""Python numbers among the arguments, which may change on each call."""

import collections
import dataclasses
import json
import math
import sys
from math import log

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.replay.twins import WARM_UP, Pair, pure, replays
from tests.support import count

pytestmark = pytest.mark.filterwarnings("ignore::torch_kiln.ReplayWarning")

ALIKE = [0.11, 0.23, 0.37, 0.41, 0.43, 0.29, 0.17]
SPECIAL = [0.5, 0.75, 1.0, 0.0, -0.0, 2.0, -1.0, 3.0, 7.5, -2.5, 1e-30, 1e39, math.inf, math.nan]
WHOLE = [3, 4, 5, 6, 7, 9, 8]
SPECIAL_WHOLE = [2, 1, 0, -1, -3, 127, 128, 256, 300, -200, 2**31, 2**53 + 1, 2**63, True, 2.5]


def gradient_of(function):
    def run(x, number):
        x = x.detach().requires_grad_()
        result = function(x, number)
        return result.detach(), *torch.autograd.grad((result * x).sum(), x)

    return run


def assigned(x, number):
    x = x.clone()
    x[1:3] = number
    return x


COMPUTED_WITH = {
    "product": lambda x, s: x * s,
    "reflected": lambda x, s: (s - x) + (s / x) + (s * x),
    "quotient": lambda x, s: x / s,
    "arithmetic": lambda x, s: x * (1 - s) ** 2 + abs(-s) / 3,
    "builtins": lambda x, s: x * min(s, 0.9) + max(s, -4),
    "alpha": lambda x, s: x.add(x.sin(), alpha=s),
    "addcmul": lambda x, s: x.addcmul(x, x.cos(), value=s),
    "lerp": lambda x, s: x.lerp(x.cos(), s),
    "clamp": lambda x, s: x.clamp(-s, s),
    "where": lambda x, s: torch.where(x > s, x, s),
    "masked_fill": lambda x, s: x.masked_fill(x > 0, s),
    "full_like": lambda x, s: x * torch.full_like(x, s),
    "assigned": assigned,
    "tensor": lambda x, s: x * torch.tensor(s, device=x.device),
    "power": lambda x, s: (x.abs() + 1) ** s,
    "leaky_relu": lambda x, s: functional.leaky_relu(x, s),
    "softplus": lambda x, s: functional.softplus(x, beta=s),
    "huber": lambda x, s: functional.huber_loss(x, x.sin(), delta=s),
    "eps": lambda x, s: functional.layer_norm(x, (5,), eps=s),
    "addmm": lambda x, s: torch.addmm(x, x[:, None], x[None], beta=s),
    "distribution": lambda x, s: torch.distributions.Normal(x, s, False).log_prob(x.sin()),
    "math": lambda x, s: x * math.sqrt(s) + math.exp(-s) * math.cos(s),
    "imported from math": lambda x, s: x * log(1 + s * s, 3),
}
TAKEN_FOR_GOOD = {
    "base": lambda x, s: s**x,
    "smoothing": lambda x, s: functional.cross_entropy(x, x.argmax(), label_smoothing=s),
    "float": lambda x, s: x * float(s),
    "tensor on the cpu": lambda x, s: x * torch.tensor(s),
    "numpy's": lambda x, s: x * np.float32(s),
}


def check_or_fail_alike(pair, *arguments):
    try:
        pair.eager(*arguments)
    except (RuntimeError, ArithmeticError, ValueError, TypeError, IndexError) as error:
        x, *rest = arguments
        with pytest.raises(type(error)):
            pair.replayed(x.to("kiln"), *rest)
    else:
        pair(*arguments)


@pytest.mark.parametrize("name", COMPUTED_WITH)
def test_a_real_number_moves(name):
    pair = Pair(gradient_of(COMPUTED_WITH[name]), rtol=1e-4, atol=1e-5)
    with replays(len(ALIKE) - WARM_UP):
        for number in ALIKE:
            pair(torch.randn(5), number)
    for number in SPECIAL[:-3]:
        check_or_fail_alike(pair, torch.randn(5), number)
    assert (math, log) == (sys.modules["math"], sys.modules["math"].log)


@pytest.mark.parametrize("name", TAKEN_FOR_GOOD)
def test_a_number_whose_very_value_counts_is_replayed_while_it_stays(name):
    pair = Pair(gradient_of(TAKEN_FOR_GOOD[name]), rtol=1e-4, atol=1e-5)
    for number in ALIKE + [0.6] * WARM_UP:
        pair(torch.randn(5), number)
    with replays(1):
        pair(torch.randn(5), 0.6)
    pair(torch.randn(5), 0.7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.uint8])
@pytest.mark.parametrize(
    ("numbers", "specials"), [(ALIKE, SPECIAL), (WHOLE, SPECIAL_WHOLE)], ids=["real", "whole"]
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: (x * s, x < s),
        lambda x, s: x.masked_fill(x > 2, s),
        lambda x, s: x.div(s, rounding_mode="floor"),
    ],
    ids=["product", "fill", "floor"],
)
def test_numbers_that_eager_treats_apart(function, numbers, specials, dtype):
    pair, x = Pair(function), torch.arange(1, 6).to(dtype)
    with replays(len(numbers) - WARM_UP):
        for number in numbers:
            pair(x, number)
    for number in specials:
        check_or_fail_alike(pair, x, number)


DECIDED_BY = {
    "branch": lambda x, n: x.sin() if n > 4 else x.cos(),
    "parity": lambda x, n: x + 1 if n % 2 else x * n,
    "truth": lambda x, n: x * n if n else x,
    "index": lambda x, n: x[n] * n,
    "slice": lambda x, n: x[:n] * n,
    "size": lambda x, n: x.new_full((n,), n),
    "loop": lambda x, n: sum((x * each for each in range(n)), x),
    "key": lambda x, n: x * {3: 1.0}.get(n, 2.0),
    "list": lambda x, n: x * list(range(10))[n],
    "text": lambda x, n: x * len(f"{n * 30}"),
    "roll": lambda x, n: x.roll(n) * n,
    "top": lambda x, n: x.topk(n).values * n,
    "arange": lambda x, n: torch.arange(n, device=x.device) * n,
    "numpy": lambda x, n: x * np.sqrt(n),
    "in a list": lambda x, n: x[:2] * torch.tensor([n, 1.0], device=x.device),
    "exact type": lambda x, n: x * n if type(n) is int else x,
    "json": lambda x, n: x * len(json.dumps({"n": n * 30})),
    "match": lambda x, n: x * {int: 2, float: 3}[type(n)],
    "power of two": lambda x, n: x.long() * 2 ** (n - 7),
}


@pytest.mark.parametrize("name", DECIDED_BY)
def test_a_whole_number_decides_what_runs(name):
    pair = Pair(DECIDED_BY[name])
    for number in [1, 2, 3, 4, 3, 2, 1, 0, 9, 8, 7, 5, *[6] * 5]:
        pair(torch.randn(10), number)
    with replays(1):
        pair(torch.randn(10), 6)


ALSO_ON_THE_HOST = {
    "mask": lambda x, s: x * s * (torch.arange(5) < s).to(x.device),
    "branch": lambda x, s: x * s if torch.tensor(s) < 2 else x,
    "rounded": lambda x, s: x * s + torch.tensor(s).floor(),
    "length": lambda x, s: x * s + len(torch.arange(s + 1, device=x.device)),
    "resized": lambda x, s: functional.interpolate(x[None, None], scale_factor=s / 4 + 2) * s,
}


@pytest.mark.parametrize("name", ALSO_ON_THE_HOST)
def test_a_number_that_also_decides_something_which_has_not_changed_yet(name):
    pair = Pair(ALSO_ON_THE_HOST[name])
    for number in [*ALIKE, 2.5, 3.5]:
        pair(torch.randn(5), number)


def test_numbers_that_were_equal_so_far_part():
    pair = Pair(lambda x, a, b: x * a + b)
    with replays(len(ALIKE) - WARM_UP):
        for number in ALIKE:
            pair(torch.randn(5), number, number)
    for a, b in zip(ALIKE, SPECIAL, strict=False):
        pair(torch.randn(5), a, b)
    with replays(1):
        pair(torch.randn(5), 4.0, 5.0)


def test_a_number_begins_to_move_late():
    pair = Pair(lambda x, scale: x * scale)
    for number in [0.5] * 6 + ALIKE:
        pair(torch.randn(5), number)
    recorded = count("RecordedCall")
    with replays(len(ALIKE)):
        for number in ALIKE:
            pair(torch.randn(5), number + 1)
    assert count("RecordedCall") == recorded


Point = collections.namedtuple("Point", ["scale", "shift"])


@dataclasses.dataclass(frozen=True)
class Frozen:
    scale: float


HOLDERS = {
    "tuple": (lambda s: (1, (s,)), lambda held: held[1][0]),
    "list": (lambda s: [s], lambda held: held[0]),
    "dict": (lambda s: {"scale": s}, lambda held: held["scale"]),
    "namedtuple": (lambda s: Point(s, 1), lambda held: held.scale),
    "dataclass": (Frozen, lambda held: held.scale),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_number_moves_inside_an_argument_which_stays_as_it_was(name, device):
    pack, unpack = HOLDERS[name]
    function, x = pure(lambda x, *, held: x * unpack(held)), torch.ones(1, dtype=torch.float64)
    with replays(len(ALIKE) - WARM_UP):
        for number in ALIKE:
            held = pack(number)
            assert function(x.to(device), held=held).item() == number
            assert unpack(held) is number


def test_numbers_come_back_with_their_types():
    pair = Pair(lambda x, s, n: {"x": x * s, "numbers": (s + 1, n // 2, n / 2, s, n > 0, 7)})
    with replays(len(ALIKE) - WARM_UP):
        for real, whole in zip(ALIKE, WHOLE, strict=True):
            numbers = pair(torch.randn(5), real, whole)["numbers"]
            assert list(map(type, numbers)) == [float, int, float, float, bool, int]


def test_a_number_in_an_object_that_is_returned_is_plain(device):
    function = pure(lambda x, scale: (x * scale, Frozen(scale * 2), {scale}))
    for number in ALIKE:
        _, frozen, members = function(torch.ones(2).to(device), number)
        assert json.dumps([frozen.scale, *members]) == json.dumps([number * 2, number])


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64])
def test_numpys_numbers_move(kind):
    pair = Pair(lambda x, s: x * s)
    # Only float64 is one of Python's numbers.
    with replays(len(WHOLE) - WARM_UP if kind is np.float64 else 0):
        for number in WHOLE:
            pair(torch.randn(5), kind(number))


def test_code_that_rejects_a_proxy_does_so_once_and_is_told_why(device):
    function, x = pure(lambda x, s: x * float.__mul__(s, 2.0)), torch.ones(1).to(device)
    function(x, 1.0)
    with pytest.raises(TypeError, match=r"proxies replaced args\[1\]"):
        function(x, 2.0)
    assert [function(x, each).item() for each in (2.0, 3.0, 4.0)] == [4, 6, 8]


def test_a_tensor_of_numpys_number_has_its_dtype():
    pair = Pair(lambda x, s: torch.tensor(s, device=x.device) + 1)
    for number in ALIKE:
        pair(torch.randn(5), np.float64(number))


def test_a_number_reaches_the_backward_pass_of_a_custom_function():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient.neg() * ctx.scale, None

    pair = Pair(gradient_of(Reverse.apply))
    with replays(len(ALIKE) - WARM_UP):
        for number in ALIKE:
            pair(torch.randn(5), number)
