"""Between tables and PyTorch's own embedding modules."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

Bag = nn.EmbeddingBag | nn.Embedding
_Value = TypeVar("_Value")

# Settings that change a module's results, each with the value at which it does not.
_PLAIN = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}


def _shared(name: str, values: list[_Value]) -> _Value:
    if len(set(values)) > 1:
        raise ValueError(f"the modules must agree in {name}, but have {values}")
    return values[0]


def common_settings(bags: Sequence[Bag]) -> tuple[str, torch.dtype, bool]:
    """The pooling, the dtype, and whether the weights train."""
    if not bags:
        raise ValueError("there must be at least one module to convert")
    for index, bag in enumerate(bags):
        if not isinstance(bag, Bag):
            raise TypeError(f"module {index} is a {type(bag).__name__}, not an nn.EmbeddingBag")
        for name, plain in _PLAIN.items():
            if getattr(bag, name) is not plain:
                raise ValueError(f"module {index} sets {name}, which tables do not have")
    if len({id(bag.weight) for bag in bags}) < len(bags):
        raise ValueError("give a shared weight once, and share it through feature_table_map")
    modes = [bag.mode if isinstance(bag, nn.EmbeddingBag) else "none" for bag in bags]
    return (
        _shared("mode", modes),
        _shared("dtype", [bag.weight.dtype for bag in bags]),
        _shared("requires_grad", [bag.weight.requires_grad for bag in bags]),
    )


def make_bag(weight: torch.Tensor, pooling: str, is_trained: bool) -> Bag:
    bag: Bag
    if pooling == "none":
        bag = nn.Embedding.from_pretrained(weight, freeze=not is_trained)
    else:
        bag = nn.EmbeddingBag.from_pretrained(weight, freeze=not is_trained, mode=pooling)
    return bag
