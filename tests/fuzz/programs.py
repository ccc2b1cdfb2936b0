"""Runs a program, and compares what it gives with eager's."""

import torch

import torch_kiln
from tests.conformance.compare import assert_same_metadata
from tests.fuzz.instructions import INSTRUCTIONS
from tests.fuzz.machine import Machine
from tests.support import fusion


def issue(program, machine):
    """Which instructions were refused."""
    refused = []
    for position, (name, choices) in enumerate(program):
        machine.structure.seed(f"{name} {choices}")
        try:
            INSTRUCTIONS[name](machine)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            refused.append((position, str(error)))
    return refused


def run(program, machine):
    """Which instructions were refused, and all results."""
    refused = issue(program, machine)
    torch_kiln.sync()
    return refused, machine.exact + machine.read, machine.close + machine.checked


def compare(actual, expected, circumstances):
    (my_refused, my_exact, my_close), (refused, exact, close) = actual, expected
    assert dict(my_refused).keys() == dict(refused).keys(), (my_refused, refused)
    assert_same_metadata((my_exact, my_close), (exact, close))
    for mine, eagers, tolerance in ((my_exact, exact, 0), (my_close, close, 1e-4)):
        for position, (x, y) in enumerate(zip(mine, eagers, strict=True)):
            if not torch.equal(x.cpu(), y):
                label = f"result {position} {circumstances}"
                torch.testing.assert_close(
                    {label: x.cpu()}, {label: y}, rtol=tolerance, atol=tolerance, equal_nan=True
                )


def check(program, bindings, device):
    expected = run(program, Machine("cpu", bindings))
    for fuse in (False, True):
        with fusion(fuse):
            actual = run(program, Machine(device, bindings))
        compare(actual, expected, f"with fusion {'on' if fuse else 'off'}, {bindings}")
