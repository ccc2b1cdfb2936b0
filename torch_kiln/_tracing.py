"""Runs a function under a tracer, which records its operators and computes nothing."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from torch_kiln._extension import core

_Result = TypeVar("_Result")


def storage_of(tensor: Tensor) -> int:
    """Unlike an address, this also distinguishes placeholders."""
    return int(tensor.untyped_storage()._cdata)


def record(tracer: core.Tracer, function: Callable[[], _Result]) -> tuple[_Result, core.Part]:
    """Raises if the function does anything that a replay could not repeat."""
    tracer.begin()
    try:
        result = function()
    except BaseException:
        with contextlib.suppress(RuntimeError):
            tracer.end()
        raise
    return result, tracer.end()
