"""Everything in PyTorch's private Python interface that differs between the supported releases."""

from typing import Any

import torch
from torch import fx


def const_data_ptr(tensor: torch.Tensor) -> int:
    """Older releases have only data_ptr(), which makes a copy-on-write tensor copy its data."""
    return int(getattr(tensor, "const_data_ptr", tensor.data_ptr)())


def copy_mutation_kinds(inner: Any, outer: Any, variable: object) -> None:  # noqa: ANN401
    """Newer releases of Dynamo keep this second record of a variable's assigned attributes."""
    if hasattr(inner, "attr_mutation_kinds"):
        outer.attr_mutation_kinds[variable] = inner.attr_mutation_kinds[variable]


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
