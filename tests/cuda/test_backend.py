"""torch.compile takes CUDA tensors. This file needs a process that never calls device(), after
which PyTorch cannot differentiate them."""

import copy

import pytest
import torch
from torch import nn

from tests import models
from tests.cuda.support import growing
from tests.support import assert_same, count, on, run_script, with_gradients
from torch_kiln import metrics


@pytest.fixture(autouse=True)
def device():
    """In place of the fixture that registers it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    metrics.clear_all()


def compiled(function):
    return torch.compile(function, backend="kiln", fullgraph=True)


def block(x, weight):
    return nn.functional.layer_norm((x @ weight).tanh() + x, (8,)).softmax(1)


def test_values_and_gradients():
    function = with_gradients(compiled(block))
    for rows in (3, 5, 9):
        inputs = [torch.randn(size, requires_grad=True) for size in ((rows, 8), (8, 8))]
        result, gradients = function(*on("cuda", inputs))
        assert result.is_cuda
        assert_same((result, gradients), with_gradients(block)(*inputs))
    assert count("KernelLaunch") >= 6


def test_a_call_is_fused_and_does_not_wait():
    function, x = compiled(lambda x: x.mul_(2).sin() + 1), torch.ones(9, device="cuda")
    function(x)
    with growing(launches=1, waits=0):
        result = function(x)
    assert_same((x, result), (torch.full((9,), 4.0), torch.full((9,), 4.0).sin() + 1))


def test_a_bad_index_raises_in_the_call():
    function, x = compiled(lambda x, index: x[index] * 2), torch.ones(3, device="cuda")
    with pytest.raises(IndexError, match="aten::index"):
        function(x, torch.tensor([3]).cuda())
    assert function(x, torch.tensor([2]).cuda()).tolist() == [2]


@pytest.mark.parametrize("attention", ["MATH", "EFFICIENT_ATTENTION"])
def test_a_transformer(attention):
    model, inputs = models.gpt2(), models.text()
    moved = copy.deepcopy(model).cuda()
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, attention)):
        loss = torch.compile(moved, backend="kiln")(**on("cuda", inputs)).loss
    expected = model(**inputs).loss
    assert_same(
        torch.autograd.grad(loss, list(moved.parameters())),
        torch.autograd.grad(expected, list(model.parameters())),
    )
    assert count("KernelLaunch") > 20


def test_graphs_on_a_gpu_that_kiln_cannot_use_run_as_they_are():
    # The emulated driver then refuses to start. PyTorch reads os.environ, and still sees its GPU.
    source = """
        import os
        os.putenv("CUDA_VISIBLE_DEVICES", "")

        def chain(x):
            for _ in range(300):
                x = x + 1
            return x

        print(torch.compile(chain, backend="kiln")(torch.ones(1, device="cuda")).item())
    """
    result = run_script(source)
    assert result.stdout == "301.0\n"
    assert "are not compiled" in result.stderr


def test_it_leaves_the_kiln_device_on_the_cpu():
    source = """
        x = torch.ones(3, device="cuda")
        print(torch.compile(lambda x: x.exp() * 0 + 2, backend="kiln")(x).tolist())
        print(torch_kiln.metrics.counter_value("KernelLaunch"))
        print((torch.ones(1).to(torch_kiln.device()) + 1).numpy())
    """
    result = run_script(source, KILN_TARGET="")
    assert result.stdout.splitlines() == ["[2.0, 2.0, 2.0]", "1", "[2.]"]
    assert "never run on hardware" in result.stderr
