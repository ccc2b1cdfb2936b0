"""The backend of `torch.compile(backend="kiln")`. Dynamo finds it through its entry point."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from torch_kiln._backend.aot import compile_with_aot_autograd
from torch_kiln._backend.direct import compile_directly
from torch_kiln._backend.writes import UnsafeWriteError, written_arguments
from torch_kiln._extension import core

_log = logging.getLogger("torch_kiln.backend")


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: object
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, and are ignored."""
    # Until its code exists, `forward` goes through a wrapper that prints every exception.
    _LazyGraphModule.force_recompile(module)
    plain: Callable[..., Any] = module.forward
    args = [each.node.hint if isinstance(each, torch.SymInt) else each for each in example_inputs]
    if direct := compile_directly(module, args):
        return direct
    try:
        written = written_arguments(module, args)
    except UnsafeWriteError as reason:
        _log.info("a graph runs operator by operator, since %s", reason)
        return plain
    compiled = compile_with_aot_autograd(module, example_inputs)
    return lambda *args: (compiled if core.suit_functional_graph(args, written) else plain)(*args)
