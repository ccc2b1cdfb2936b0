"""Containers into and out of PyTorch's higher-order operators."""

import functools

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.containers.samples import State
from torch_kiln.containers import TensorDict

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

recomputed = functools.partial(checkpoint, use_reentrant=False)


def body(x):
    """`torch.stack` needs the container's own `__torch_function__`, inside the operator too."""
    return torch.stack([x, x * x])[1] + 1


def with_state(x):
    return State(vector=x["inner", "y"] * 2, scalar=x["x"].sin(), label="new", shape=x.shape)


region = torch.compiler.nested_compile_region(body)

# Each with the same function in plain Python.
OPERATORS = {
    "checkpoint": (lambda x: checkpoint(body, x, use_reentrant=False), body),
    "by keyword and in a list": (
        lambda x: recomputed(lambda some, other: some[0] * other, [x], other=x),
        lambda x: x * x,
    ),
    "region": (lambda x: region(region(x)), lambda x: body(body(x))),
    "cond": (lambda x: torch.cond(x["x"].sum() > 0, body, lambda x: x * 2, (x,)), body),
    "cond to a dataclass": (
        lambda x: torch.cond(x["x"].sum() < 0, with_state, lambda x: with_state(x * 2), [x]),
        lambda x: with_state(x * 2),
    ),
    "while_loop": (
        lambda x: while_loop(
            lambda i, x: i < 2, lambda i, x: (i + 1, body(x)), (torch.tensor(0), x)
        )[1],
        lambda x: body(body(x)),
    ),
    "map": (lambda x: map_rows(body, x), body),
    "scan": (
        lambda x: scan(lambda total, row: (total + row, total * row), x[0] * 0, x)[1],
        lambda x: torch.stack([x[0] * 0, x[0] * x[1], (x[0] + x[1]) * x[2]]),
    ),
    "associative_scan": (
        lambda x: associative_scan(lambda a, b: a + b, x, 0, combine_mode="generic"),
        lambda x: torch.stack([x[0], x[0] + x[1], x[0] + x[1] + x[2]]),
    ),
}


@pytest.mark.parametrize("backend", ["kiln", "eager"])
@pytest.mark.parametrize("name", OPERATORS)
def test_values_and_gradients(name, backend):
    inputs = torch.rand(3, requires_grad=True), torch.rand(3, 2, requires_grad=True)

    def run(function):
        result = function(TensorDict({"x": inputs[0], "inner": {"y": inputs[1]}}, (3,)))
        leaves = tree_leaves(result)
        gradients = torch.autograd.grad(sum(leaf.square().sum() for leaf in leaves), inputs)
        return (type(result), result.shape), (leaves, gradients)

    function, plain = OPERATORS[name]
    actual, expected = run(torch.compile(function, backend=backend, fullgraph=True)), run(plain)
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1])
