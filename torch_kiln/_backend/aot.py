"""Compiles a graph that has a gradient or returns views, through AOTAutograd."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch.utils.checkpoint import CheckpointPolicy

from torch_kiln._backend.partition import compile_graph
from torch_kiln._torch_versions import is_rng_op


def compile_with_aot_autograd(
    module: fx.GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    compiler = aot_autograd(
        fw_compiler=compile_graph, partition_fn=_partition, keep_inference_input_mutations=True
    )
    with config.patch(
        # By default the whole backward pass is traced under the autocast around the call, even the
        # part for code that turned it off. Eager's runs in the dtypes of the forward pass.
        backward_pass_autocast="off",
        # A budget of 0 would ignore what has to be saved.
        activation_memory_budget=config.activation_memory_budget or math.ulp(1.0),
    ):
        return compiler(module, example_inputs)


def _partition(
    joint: fx.GraphModule,
    inputs: object,
    **options: Any,  # noqa: ANN401
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Under a memory budget the partitioner would recompute random numbers, and get other values.

    Only checkpointing restores the generator first.
    """
    for node in filter(is_rng_op, joint.graph.nodes):
        if not partitioners.must_recompute(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    if _draws_in(forward).isdisjoint(_draws_in(backward)):
        return forward, backward
    return partitioners.default_partition(joint, inputs, **options)


def _draws_in(module: fx.GraphModule) -> set[str]:
    return {node.name for node in module.graph.nodes if is_rng_op(node)}
