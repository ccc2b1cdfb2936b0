"""step() and compile()."""

import itertools
import sys

import pytest
import torch

import torch_kiln
from tests.support import count
from torch_kiln import runtime
from torch_kiln.xla import _steps


@pytest.fixture
def x(device):
    return torch.ones(4).to(device)


def cuts():
    return count("ExecuteComputation")


def test_a_step_cuts_at_both_ends_and_not_after_an_optimizer(x):
    optimizer = torch.optim.SGD([x.requires_grad_()], lr=0.5)
    loss = x.sum()
    with torch_kiln.step():
        assert cuts() == 1
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert cuts() == 1
    assert cuts() == 2
    assert x.tolist() == [0.5] * 4


@pytest.mark.parametrize(
    "decorate", [torch_kiln.step(), torch_kiln.compile, torch_kiln.compile(full_graph=True)]
)
def test_decorators(decorate, x):
    @decorate
    def double(x, *, times):
        """Its docstring."""
        return x * times

    result = double(x, times=2)
    assert cuts() == 1
    assert (result.tolist(), double.__name__, double.__doc__) == (
        [2] * 4,
        "double",
        "Its docstring.",
    )


def test_a_module_can_be_compiled(x):
    assert torch_kiln.compile(torch.nn.ReLU())(-x).tolist() == [0] * 4


@pytest.mark.parametrize(
    ("cut", "cause"),
    [
        (lambda y: y.sum().item(), "the host read a value"),
        (lambda y: y.nonzero(), r"run at once \(aten::nonzero\)"),
        (lambda y: torch_kiln.sync(), r"sync\(\) was called"),
    ],
)
def test_full_graph_raises_at_a_cut_and_loses_nothing(cut, cause, x):
    @torch_kiln.compile(full_graph=True, name="my step")
    def function():
        cut(x.add_(1))

    with pytest.raises(RuntimeError, match=f"my step has full_graph=True.*{cause}"):
        function()
    assert x.tolist() == [2] * 4


def test_full_graph_allows_what_needs_no_cut(x):
    with torch_kiln.compile(full_graph=True):
        y = torch_kiln.compile(torch.exp)(x + 1)
        assert x[0].item() == 1
        y = y * torch.ones(4).to(x.device)
    assert cuts() == 1


def test_too_many_graphs_raise_with_the_difference(x):
    function = torch_kiln.compile(lambda x: x.mul_(2), max_different_graphs=2)
    function(x)
    function(x[:3])
    function(x.view(2, 2))
    runtime.clear_cache()
    function(x)
    with pytest.raises(RuntimeError, match=r"max_different_graphs=2.*'self'.* has rank 3, .*rank"):
        function(x.view(1, 2, 2))
    assert x.tolist() == [32, 32, 32, 16]
    function(x)


def test_a_with_statement_remembers_its_graphs_across_iterations(x):
    def run(function):
        with torch_kiln.compile(max_different_graphs=1):
            return function(x + 1)

    run(torch.exp)
    run(torch.exp)
    with pytest.raises(RuntimeError, match=r"test_regions.py.*is aten::sin, .* it is aten::exp"):
        run(torch.sin)


@pytest.mark.parametrize("limit", [0, -1, 1.5])
def test_a_limit_that_makes_no_sense_is_refused(limit):
    with pytest.raises(ValueError, match="max_different_graphs must be None or at least 1"):
        torch_kiln.compile(max_different_graphs=limit)


@pytest.mark.parametrize("scope", [torch_kiln.step, _steps.step])
def test_ctrl_c_at_any_moment_leaves_the_region(scope, x):
    """Python handles a signal when a function begins, and when a built-in one returns."""

    def is_interrupted(moment):
        moments = itertools.count()

        def interrupt(_frame, event, _arg):
            if event in ("call", "c_return") and next(moments) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            with scope():
                x.add_(1)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    optimizer = torch.optim.SGD([x])
    moment = 0
    while is_interrupted(moment):
        moment += 1
        before = count("ExecuteComputation")
        x.add_(1)
        optimizer.step()
        assert count("ExecuteComputation") == before + 1, moment
    assert moment > 3
