"""Functions whose meaning AOTAutograd would change. The backend keeps eager's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import assert_identical, assert_same, count


@pytest.fixture(params=["cpu", "kiln"])
def place(request):
    torch.compiler.reset()
    return torch.device(request.param)


def kiln(function, **options):
    return torch.compile(function, backend="kiln", **options)


def write_and_peek(written, other, weight):
    written.mul_(2)
    return other[0], written[1:], other * weight


def write_and_read(written, other, weight):
    written.add_(1)
    return other * weight


ARGUMENTS = {
    "apart": lambda table: (table[:3].clone(), table[2:].clone()),
    "overlapping": lambda table: (table[:3], table[2:]),
    "elsewhere": lambda table: (table[2:], table[1:4]),
    "the same": lambda table: (table[:3], table[:3]),
    "stepped": lambda table: (table[::2], table[2:].clone()),
    "stepped and shared": lambda table: (table[::2], table[1:4]),
}


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("first", ["apart", "overlapping"])
@pytest.mark.parametrize("function", [write_and_peek, write_and_read])
def test_arguments_that_share_memory_or_are_stepped(function, first, has_gradient, place):
    def run(function, place):
        results = []
        for name in (first, *ARGUMENTS):
            table = torch.arange(15.0).view(5, 3).to(place, copy=True)
            weight = torch.ones(3, device=place, requires_grad=has_gradient)
            results.append((function(*ARGUMENTS[name](table), weight), table))
        return results

    assert_identical(run(kiln(function), place), run(function, "cpu"))


def shift(x):
    x[1:] += x[:-1]


def centre(x):
    x -= x[0]


def add_transpose(x):
    x += x.T


def write_expanded(x):
    x[0].expand(2, -1).add_(1)


def scatter_itself(x):
    x.index_add_(0, torch.tensor([3, 2, 1, 0], device=x.device), x)


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("write", [shift, centre, add_transpose, write_expanded, scatter_itself])
def test_a_write_that_eager_refuses(write, has_gradient, place):
    def function(x, weight):
        write(y := x * weight)
        return y[1], y * 2

    inputs = torch.ones(4, 4, device=place), torch.ones(4, device=place, requires_grad=has_gradient)
    with pytest.raises(RuntimeError, match="unsupported operation"):
        function(*[each.cpu() for each in inputs])
    with pytest.raises(RuntimeError, match="unsupported operation"):
        kiln(function)(*inputs)


def test_views_that_meet_only_at_another_size(place):
    def function(x, weight):
        y = x * weight
        y[:3] += y[-3:]
        return y

    compiled, weight = (
        kiln(function, dynamic=True),
        torch.ones((), device=place, requires_grad=True),
    )
    assert compiled(torch.ones(8, device=place), weight).tolist() == [2] * 3 + [1] * 5
    with pytest.raises(RuntimeError, match="unsupported operation"):
        compiled(torch.ones(5, device=place), weight)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x - 5).unfold(0, 4, 2).abs_() * w,
        lambda x, w: x.unfold(0, 4, 2).neg_() * w,
        lambda x, w: x.as_strided((3, 4), (2, 1)).add_(1) * w,
        lambda x, w: x.as_strided((4,), (1,), 0).mul_(2) * w,
        lambda x, w: x.add_(1).as_strided((4,), (2,), 1) * w,
        lambda x, w: x.view(3, 4).t_().add_(1).T * w,
    ],
)
def test_a_write_through_windows_or_strides(function, place):
    def run(function, place):
        whole = torch.arange(14.0).to(place, copy=True)
        weight = torch.ones(4, device=place, requires_grad=True)
        result = function(whole[2:], weight)
        return result, whole, torch.autograd.grad(result.sum(), weight)

    assert_identical(run(kiln(function), place), run(function, "cpu"))


def test_ordinary_writes_are_still_compiled(place):
    def function(x, weight, total):
        y = (x * weight).relu_()
        y = y.clone().mul_(2)
        y[0] += y[1]
        y += y
        total[1:].add_(y.detach().sum())
        return y.expand(2, -1, -1).sin()

    def run(function, place):
        x, total = torch.ones(3, 4, device=place), torch.zeros(2, device=place)
        return function(x, torch.ones(4, device=place, requires_grad=True), total), total

    compiled = kiln(function)
    assert_same(run(compiled, place), run(function, "cpu"))
    launches, recorded = count("KernelLaunch"), count("RecordedOp")
    run(compiled, place)
    assert count("KernelLaunch") > launches
    assert count("RecordedOp") - recorded <= 3  # the arguments


def with_a_condition(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)).clone().relu_()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True)), {"dynamic": True}),
        (lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.ReLU(inplace=True)), {}),
        (lambda: with_a_condition, {}),
    ],
)
def test_ordinary_models_that_write_are_still_compiled(make, options):
    torch.compiler.reset()
    x = torch.randn(2, 4, 5, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    result = kiln(make(), **options)(x)
    assert "CompiledFunction" in result.grad_fn.name()
    assert_same(result, make()(x))


def test_an_argument_that_is_transposed_in_place(place):
    def run(function, place):
        x = torch.arange(6.0).view(2, 3).to(place, copy=True)
        weight = torch.ones(2, device=place, requires_grad=True)
        return torch.autograd.grad(function(x, weight).sum(), weight), x

    def function(x, weight):
        return x.t_() * weight

    assert_identical(run(kiln(function), place), run(function, "cpu"))


def test_a_graph_that_is_not_compiled_leaves_autocast_as_it_was(place):
    def function(x, weight):
        with torch.autocast(x.device.type):
            return (x * 2).unfold(0, 4, 2).abs_() @ weight

    kiln(function)(torch.ones(8, device=place), torch.ones(4, 2, device=place, requires_grad=True))
    # Left inside, the thread would go on using its cached casts of the weights.
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_backward_pass_of_a_block_without_autocast(dtype, place):
    def head(x, first, last):
        hidden = (x @ first).float()
        with torch.autocast(x.device.type, enabled=False):
            return hidden @ last

    def gradient(function, place):
        last = torch.full((8, 4), 0.2501, device=place, requires_grad=True)
        with torch.autocast(place.type, dtype):
            y = function(torch.ones(3, 8, device=place), torch.eye(8, device=place), last)
        return torch.autograd.grad(y.sum() * (2**16 + 1), last)

    assert_identical(gradient(kiln(head), place), gradient(head, torch.device("cpu")))


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "exponential": lambda x: x * torch.empty_like(x).exponential_(),
    "checkpointed": lambda x: checkpoint(F.dropout, x, use_reentrant=False),
}


@pytest.mark.parametrize("budget", [0, 0.3, 0.7])
@pytest.mark.parametrize("noise", NOISES)
def test_backward_sees_the_forward_passs_numbers_under_a_memory_budget(noise, budget, place):
    x = torch.ones(64, 64, device=place, requires_grad=True)
    weight = torch.eye(64, device=place, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = kiln(lambda x, w: NOISES[noise](x @ w) @ w)(x, weight)
        y.sum().backward()
    assert y.std() > 0.5
    assert_same(x.grad, y.detach().cpu())


def test_a_float_that_changes_prints_nothing(place, capfd):
    cool, x = kiln(lambda x, temperature: (x / temperature).softmax(-1)), torch.randn(4, 9)
    for temperature in (0.5, 0.7, 0.9):
        assert_same(cool(x.to(place), temperature), (x / temperature).softmax(-1))
    assert capfd.readouterr() == ("", "")
