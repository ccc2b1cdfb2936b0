"""Fails each allocation of a training step in turn. It needs failing_allocator.c preloaded."""

import copy
import ctypes
import itertools

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_kiln
from tests.support import assert_identical, on

fail_after = ctypes.CDLL(None).fail_after
fail_after.argtypes, fail_after.restype = [ctypes.c_long] * 2, ctypes.c_long

OPTIMIZERS = {
    # It reads values on the host, so one update takes many runs.
    "Adafactor": torch.optim.Adafactor,
    "AdamW": torch.optim.AdamW,
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    # Matmuls come between its writes.
    "Muon": lambda parameters: torch.optim.Muon(
        [p for p in parameters if p.dim() == 2], ns_steps=1
    ),
}


def make_model():
    """Its tensors are too small for the device's cache, which would not ask for them again. Both a
    kernel and ATen allocate after the running statistics are written."""
    return nn.Sequential(
        nn.Conv1d(2, 4, 3),
        nn.BatchNorm1d(4),
        nn.GroupNorm(2, 4, affine=False),
        nn.Conv1d(4, 3, 3, bias=False),
        nn.Flatten(),
        nn.Linear(12, 5, bias=False),
        nn.Linear(5, 2, bias=False),
    )


def record(model, x):
    model.zero_grad()
    model(x).square().mean().backward()


def step(model, optimizer, x):
    record(model, x)
    optimizer.step()


def state_of(model, optimizer):
    """Without the counts of steps, which are the host's to begin with."""
    moments = [
        {name: value for name, value in state.items() if name != "step"}
        for state in optimizer.state.values()
    ]
    return on("cpu", tree_leaves([model.state_dict(), moments]))


def fails(granted, refusals, work):
    """Whether the work raised, and whether it came as far as the refusal."""
    fail_after(granted, refusals)
    try:
        work()
        has_raised = False
    except (RuntimeError, MemoryError):
        has_raised = True
    return has_raised, fail_after(0, 0) < 0


def trial(name, is_first, refusals, prototype, x):
    """Returns the number of allocations whose failure stopped the step."""

    def prepare():
        model = copy.deepcopy(prototype)
        optimizer = OPTIMIZERS[name](model.parameters())
        if not is_first:
            step(model, optimizer, x)
        torch_kiln.sync()
        return model, optimizer

    before = state_of(*(pair := prepare()))
    step(*pair, x)
    after = state_of(*pair)
    stopped = 0
    for granted in itertools.count():
        pair = prepare()
        # Nothing runs until the optimizer's step.
        record(pair[0], x)
        has_raised, has_refused = fails(granted, refusals, pair[1].step)
        if not has_refused:
            break
        stopped += has_raised
        try:
            assert_identical(state_of(*pair), before if has_raised else after)
            step(*pair, x)
            assert all(each.isfinite().all() for each in state_of(*pair))
        except Exception as error:
            error.add_note(f"{name}, {is_first=}, {refusals=}, after {granted} allocations")
            raise
    return stopped


def main():
    device = torch_kiln.device()
    torch.manual_seed(0)
    # oneDNN crashes when it is refused the memory for one of its own objects.
    torch.backends.mkldnn.enabled = False
    prototype, x = make_model().to(device), torch.randn(6, 2, 8).to(device)
    for name, is_first, refusals in itertools.product(OPTIMIZERS, (False, True), (1, 10**9)):
        print(trial(name, is_first, refusals, prototype, x))


if __name__ == "__main__":
    main()
