"""Everything in PyTorch's private Python interface that differs between the supported releases."""

import torch
from torch import fx


def is_rng_op(node: fx.Node) -> bool:
    """Whether the node draws random numbers. The partitioner has this test only from 2.14 on."""
    operator = node.target
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    schema = operator._schema.arguments
    arguments = {each.name: each.default_value for each in schema}
    arguments |= dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)
    # Attention has the tag even without dropout.
    return torch.Tag.nondeterministic_seeded in operator.tags and arguments.get("dropout_p") != 0
