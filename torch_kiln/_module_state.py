"""Tells the device which tensors are modules' parameters and buffers.

One that is still pending gets its first value before its first update, so a failed step cannot lose
it. To the device a buffer looks like any other tensor.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from torch_kiln._extension import core


def mark_module_state() -> None:
    modules.register_module_buffer_registration_hook(_mark_registered)
    modules.register_module_parameter_registration_hook(_mark_registered)
    # to() and similar methods, copies and pickles replace tensors without registering them.
    for name in ("_apply", "__setstate__"):
        setattr(torch.nn.Module, name, _marking_afterwards(getattr(torch.nn.Module, name)))


def _mark(tensor: object) -> None:
    if not torch.compiler.is_compiling() and isinstance(tensor, Tensor):
        core.mark_state(tensor)


def _mark_registered(module: torch.nn.Module, name: str, tensor: Tensor | None) -> None:
    _mark(tensor)


def _marking_afterwards(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def run(self: torch.nn.Module, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        for table in ("_parameters", "_buffers"):
            for tensor in vars(self).get(table, {}).values():
                _mark(tensor)
        return result

    return run
