"""The backend of `torch.compile(backend="kiln")`. Dynamo finds it through its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from torch_kiln._backend.direct import compile_directly
from torch_kiln._backend.partition import compile_graph


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: object
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, and mean nothing here."""
    return compile_directly(module, example_inputs) or aot_autograd(
        fw_compiler=compile_graph,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
