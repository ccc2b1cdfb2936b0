"""Keys and values in tensors of a fixed length, so that every token runs the same operators."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

from torch_kiln._extension import core


def rounded_length(length: int, least: int) -> int:
    """Each length needs a recording, so there are few: 1, 2, 3, 4, 6, 8, 12... times the
    minimum."""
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
        if core.native_device().type == "cpu":
            torch.ops._kiln._write_position_(keys, values, *states, self.position)
        else:
            keys[:, :, self.position.view(1)], values[:, :, self.position.view(1)] = states
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.position

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def fixed_cache(source: Any, filled: int, capacity: int, position: Tensor) -> Cache:
    """A copy of `source`, which is a growing cache or a full one of this kind."""
    layers: list[Any] = []
    for layer in source.layers:
        keys, values = (placed(each, 2, filled, capacity) for each in (layer.keys, layer.values))
        layers.append(_FixedLayer(keys, values, position))
    return Cache(layers=layers)


class Mirror:
    """Updates a growing cache to what it would hold had it appended each position itself."""

    def __init__(self, growing: Any) -> None:
        self._layers = growing.layers
        self._shown: list[tuple[Tensor, Tensor]] = []

    def show(self, fixed: Any, filled: int, as_copy: bool = False) -> None:
        shown = []
        for layer, source in zip(self._layers, fixed.layers, strict=True):
            first = max(0, filled - layer.sliding_window + 1) if layer.is_sliding else 0
            keys, values = source.keys[:, :, first:filled], source.values[:, :, first:filled]
            shown.append((keys.clone(), values.clone()) if as_copy else (keys, values))
        # Last, so that an interrupt is unlikely to leave layers of different lengths.
        for layer, (keys, values) in zip(self._layers, shown, strict=True):
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = filled
        self._shown = shown

    def take_changes(self) -> None:
        """If the user has replaced the views with other tensors, copies those into the views."""
        for layer, views in zip(self._layers, self._shown, strict=True):
            for view, found in zip(views, (layer.keys, layer.values), strict=True):
                if found is view:
                    continue
                if getattr(found, "shape", None) != view.shape:
                    raise RuntimeError(
                        "kiln: a logits processor or a stopping criterion has resized the cache,"
                        " which a model cannot follow after replay_generation()"
                    )
                view.copy_(found.clone())


def padded_cache(source: Any, length: int) -> DynamicCache:
    """The cache of cross-attention, which decoding never writes."""
    return DynamicCache(
        tuple(placed(each, 2, each.shape[2], length) for each in (layer.keys, layer.values))
        for layer in source.layers
    )
