"""What several test files share."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import torch_kiln
from torch_kiln import metrics
from torch_kiln._extension import core

ROOT = Path(__file__).parent.parent
EXACT = {"rtol": 0, "atol": 0}


def is_on_gpu():
    torch_kiln.device()
    return core.native_device().type != "cpu"


def count(name):
    return metrics.counter_value(name) or 0


def counts(prefix):
    names = (name for name in metrics.counter_names() if name.startswith(prefix))
    return {name.removeprefix(prefix): count(name) for name in names}


def unfused():
    return counts("unfused::")


def on(device, tree):
    """A copy of each tensor on `device`, as a new leaf."""

    def move(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, move, tree)


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(on("cpu", actual), expected, equal_nan=True, **tolerances)


def assert_identical(actual, expected):
    assert_same(actual, expected, rtol=0, atol=0)


def check(function, *inputs, **tolerances):
    """Run `function` on the CPU and on the device, compare, and return the device's result."""
    expected = function(*on("cpu", inputs))
    actual = function(*on(torch_kiln.device(), inputs))
    assert_same(actual, expected, **tolerances)
    return actual


def integers(*sizes, grad=False):
    return torch.randint(-3, 4, sizes).float().requires_grad_(grad)


def with_gradients(function):
    def run(*inputs):
        result = function(*inputs)
        seed = (torch.arange(result.numel()) % 5 - 2.0).view(result.shape).to(result.device)
        leaves = [each for each in inputs if each is not None and each.requires_grad]
        return result, torch.autograd.grad(result, leaves, seed)

    return run


def leaves(*inputs):
    return [each.requires_grad_() for each in inputs]


def peak_bytes(work):
    """The most that the device's tensors grew by while `work` ran."""
    torch_kiln.sync()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    work()
    torch_kiln.sync()
    return torch.accelerator.max_memory_allocated() - before


@contextlib.contextmanager
def fusion(is_on):
    """As KILN_FUSION does for a whole process."""
    core.set_fusion(is_on)
    try:
        yield
    finally:
        core.set_fusion(True)


@contextlib.contextmanager
def onednn(is_on):
    """PyTorch's test helpers forbid assigning to the flag, once they are imported."""
    with torch.backends.mkldnn.flags(is_on, None, None, None):
        yield


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def run_script(source, **environment):
    """Run `source` in a new process, which must succeed, with `torch` and `torch_kiln` imported."""
    result = run_python("-c", "import torch, torch_kiln\n" + textwrap.dedent(source), **environment)
    assert result.returncode == 0, result.stderr
    return result


def snippets(page, language="python"):
    """The blocks of code in a page of the manual."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
