"""A program as a pure function, whose data are its arguments and its state.

Eager runs first, and notes the tensors and scalars that the program draws. They reach the function
in another way before each call.
"""

import random

import torch

import torch_kiln
from tests.fuzz.machine import Machine
from tests.fuzz.programs import compare, run

CALLS = 9


class Drawing(Machine):
    """Offsets follow the bindings, and stay. Data and scalars have seeds of their own."""

    def __init__(self, bindings, data_seed, scalar_seed):
        super().__init__("cpu", bindings)
        self.generator.manual_seed(data_seed)
        self.scalar_source = random.Random(scalar_seed)
        self.scalars, self.drawn, self.inputs = [], [], []

    def upload(self, data):
        self.drawn.append(data.clone())
        self.inputs.append(data)
        return data

    def scalar(self):
        self.scalars.append(self.scalar_source.choice(self.scalar_choices()))
        return self.scalars[-1]


class Supplied(Machine):
    def __init__(self, device, bindings, inputs, scalars):
        super().__init__(device, bindings)
        self.inputs, self.scalars = iter(inputs), iter(scalars)

    def upload(self, data):
        return next(self.inputs)

    def download(self, tensor):
        """A read would keep the call from being replayed."""
        return tensor.clone()

    def array_of(self, tensor):
        """So would an array."""
        return tensor

    def scalar(self):
        self.scalar_choices()
        return next(self.scalars)


def _replace(_, data):
    return data


def _write(old, data):
    return old.copy_(data)


def _assign_data(old, data):
    old.data = data
    return old


def _move_into_a_larger_storage(_, data):
    return data.new_zeros(data.numel() + 5)[3:-2].view(data.shape).copy_(data)


CHANGES = (_replace, _write, _assign_data, _move_into_a_larger_storage)


def _is_like(old, data):
    return (old.shape, old.dtype, old.stride()) == (data.shape, data.dtype, data.stride())


def check_replayed(program, bindings, device):
    choices = random.Random(bindings.seed)
    state = []

    @torch_kiln.compile(is_fn_pure=True)
    def function(arguments, scalars):
        return run(program, Supplied(device, bindings, [*state, *arguments], scalars))

    share_of_state, scalar_seed = choices.random(), 0
    outcomes = []
    for call in range(CALLS):
        scalar_seed += choices.random() < 0.4
        eager = Drawing(bindings, bindings.seed + call, scalar_seed)
        expected = run(program, eager)
        inputs = [data.to(device) for data in eager.drawn]
        for position, (old, data) in enumerate(zip(state, inputs, strict=False)):
            if _is_like(old, data):
                inputs[position] = choices.choice(CHANGES)(old, data)
        length = round(share_of_state * len(inputs))
        state[:] = inputs[:length]
        refused, exact, close = function(inputs[length:], eager.scalars)

        circumstances = f"of call {call} as a pure function, {bindings}"
        compare(([], inputs, []), ([], eager.inputs, []), f"among the inputs {circumstances}")
        compare((refused, exact, close), expected, circumstances)
        # Results that lie in an input change with it.
        storages = {each.untyped_storage()._cdata for each in inputs}
        fresh = [each for each in exact if each.untyped_storage()._cdata not in storages]
        outcomes += ((each, each.cpu()) for each in fresh)

    for result, value in outcomes:
        torch.testing.assert_close(result.cpu(), value, rtol=0, atol=0, equal_nan=True)
