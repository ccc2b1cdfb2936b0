"""Keys and values in tensors of a fixed length, so that every token runs the same operators."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache


def rounded_length(length: int, least: int) -> int:
    """Each length costs a recording, so there are few: 1, 2, 3, 4, 6, 8, 12... times the least."""
    step = max(least, 1 << max(0, (length - 1).bit_length() - 2))
    return -(-length // step) * step


def placed(tensor: Tensor, dim: int, end: int, length: int, fill: int = 0) -> Tensor:
    """A new tensor that has `length` along `dim`, and in which `tensor` ends at `end`."""
    sizes = list(tensor.shape)
    count, sizes[dim] = sizes[dim], length
    result = tensor.new_full(sizes, fill)
    result.narrow(dim, end - count, count).copy_(tensor)
    return result


class _FixedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """Takes one position at a time. A sliding window is left to the model's mask."""

    keys: Tensor
    values: Tensor
    is_compileable = True
    is_sliding = False

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        self.keys, self.values, self.position = keys, values, position
        self.is_initialized = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """It has its tensors from the start."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        # Under autocast, a growing cache promotes them.
        states = key_states.to(keys.dtype), value_states.to(values.dtype)
        torch.ops._kiln._write_position_(keys, values, *states, self.position)
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.position

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def fixed_cache(source: Any, filled: int, capacity: int, position: Tensor) -> Cache:
    """Takes the tensors out of `source`, which is a growing cache or a full one of this kind."""
    layers: list[Any] = []
    for layer in source.layers:
        keys, values = (placed(each, 2, filled, capacity) for each in (layer.keys, layer.values))
        layers.append(_FixedLayer(keys, values, position))
    for layer in source.layers:
        layer.keys = layer.values = None
    return Cache(layers=layers)


def restore(growing: Any, fixed: Any, filled: int) -> None:
    """Leaves `growing` as it would be had it taken each position itself."""
    for layer, source in zip(growing.layers, fixed.layers, strict=True):
        first = 0
        if layer.is_sliding:
            first = max(0, filled - layer.sliding_window + 1)
            layer.cumulative_length = filled
        layer.keys = source.keys[:, :, first:filled].clone()
        layer.values = source.values[:, :, first:filled].clone()


def padded_cache(source: Any, length: int) -> DynamicCache:
    """Of cross-attention, which no token writes."""
    return DynamicCache(
        tuple(placed(each, 2, each.shape[2], length) for each in (layer.keys, layer.values))
        for layer in source.layers
    )
