"""Autograd's zero tensors, whose product with NaN or an infinity is zero."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import torch_kiln
from tests.support import assert_same, check, count, on

X = torch.tensor([-1.5, 2.0, torch.inf])
TWOS = torch.full((3,), 2.0)

WITH_A_CONSTANT = {
    "pow": lambda x, two: x**two,
    "div": lambda x, two: (x + torch.inf) / two,
    "mul": lambda x, two: x * two,
    "addcmul": lambda x, two: torch.addcmul(two, x, two),
    "dot": lambda x, two: x.dot(two),
    "vdot": lambda x, two: two.vdot(x),
    "cat": lambda x, two: torch.cat([x, two]),
    "where": lambda x, two: torch.where(x > 0, x, two),
    "mv": lambda x, two: two.expand(2, 3) @ x[:3],
    "copy": lambda x, two: (x * 1).copy_(two),
    "in place": lambda x, two: (two * 1).mul_(x),
}


@pytest.fixture(params=["cpu", "kiln"])
def place(request):
    torch.compiler.reset()
    return torch.device(request.param)


def tangent_of(function, x, *others):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        return forward_ad.unpack_dual(function(dual, *others)).tangent


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", WITH_A_CONSTANT)
def test_forward_mode_with_a_constant_operand(name):
    function = WITH_A_CONSTANT[name]
    check(lambda x, two: tangent_of(function, x, two), X, TWOS)
    check(lambda x, two: torch.func.jacfwd(function)(x, two), X, TWOS)


def through_sgn(x):
    """The gradient of `sgn` is a zero tensor, and then meets the infinite slope of the root."""
    return (x * x).sqrt().sgn() + x


def gradient_of(function, x):
    return torch.autograd.grad(function(x).sum(), x)


def test_a_gradient_that_is_a_zero_tensor():
    (gradient,) = check(lambda x: gradient_of(through_sgn, x), torch.zeros(3, requires_grad=True))
    assert gradient.tolist() == [1] * 3


USES = {
    "mul": lambda zero, x: zero * x,
    "add": lambda zero, x: x - zero,
    "div": lambda zero, x: zero / (x * 0),
    "view": lambda zero, x: zero[1:] * x[1:],
    "other": lambda zero, x: zero.cos() * x,
    "copy": lambda zero, x: x.clone().copy_(zero),
    "itself": lambda zero, x: zero,
}


def zeros_on(place, *sizes):
    return torch._efficientzerotensor(sizes, device=place)


@pytest.mark.parametrize("name", USES)
def test_uses_on_the_device(name, device):
    actual = USES[name](zeros_on(device, 3), X.to(device))
    expected = USES[name](zeros_on("cpu", 3), X)
    assert actual._is_zerotensor() == expected._is_zerotensor()
    assert_same(actual, expected.clone())


def test_they_cross_devices_and_are_never_written(device):
    assert zeros_on("cpu", 2).to(device).tolist() == zeros_on(device, 2).tolist() == [0, 0]
    assert (X.to(device) * zeros_on("cpu")).tolist() == [0, 0, 0]
    for write in (torch.Tensor.add_, torch.Tensor.copy_):
        with pytest.raises(RuntimeError, match="ZeroTensors are immutable"):
            write(zeros_on(device, 3), X.to(device))


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("is_first", [False, True], ids=["later", "first"])
def test_as_an_argument_of_the_backend(place, is_first, has_gradient):
    def function(maybe_zero, x):
        return maybe_zero * x + 1

    def run(function, place):
        x = X.to(place, copy=True).requires_grad_(has_gradient)
        given = [zeros_on(place, 3), torch.zeros(3, device=place)]
        return [function(each, x) for each in (given if is_first else given[::-1])]

    assert_same(run(torch.compile(function, backend="kiln"), place), run(function, "cpu"))


@pytest.mark.parametrize("where", ["inside", "after"])
def test_in_the_backward_pass_of_the_backend(place, where):
    x = torch.zeros(3, device=place, requires_grad=True)
    if where == "inside":
        function = torch.compile(through_sgn, backend="kiln")
    else:
        root = torch.compile(lambda x: (x * x).sqrt(), backend="kiln")

        def function(x):
            return root(x).sgn() + x

    assert gradient_of(function, x)[0].tolist() == [1] * 3


@pytest.mark.parametrize("has_gradient", [False, True])
def test_the_backend_does_not_drop_a_tangent(place, has_gradient):
    compiled, (x, two) = torch.compile(torch.pow, backend="kiln"), on(place, (X, TWOS))
    two.requires_grad_(has_gradient)
    compiled(x, two)
    assert_same(tangent_of(compiled, x, two), tangent_of(torch.pow, X, TWOS))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("where", ["inside", "after"])
def test_in_the_backward_pass_of_a_pure_scan(place, where):
    def scanned(xs):
        def body(carry, x):
            return carry + x, through_sgn(x) if where == "inside" else (x * x).sqrt()

        _, ys = torch_kiln.scan(body, xs.new_zeros(3), xs, is_fn_pure=True)
        return ys if where == "inside" else ys.sgn()

    (gradient,) = gradient_of(scanned, torch.zeros(4, 3, device=place, requires_grad=True))
    assert gradient.tolist() == [[int(where == "inside")] * 3] * 4
    assert count("KernelLaunch") > 0


@pytest.mark.filterwarnings("error")
def test_as_the_gradient_of_pure_layers(place):
    layers = [nn.Linear(3, 3).to(place) for _ in range(3)]
    x = torch.randn(2, 3, device=place)
    torch_kiln.scan_layers(layers, x, is_layer_pure=True).sgn().sum().backward()
    assert_same([layer.weight.grad for layer in layers], [torch.zeros(3, 3)] * 3)
