"""Runs the model on one token after another, once the prompt is in its cache."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from torch_kiln._generation import cache as caches
from torch_kiln._generation.cache import placed, rounded_length
from torch_kiln._replay.learner import Learner
from torch_kiln._replay.repetition import Repeated

# No step needs these. A tokenizer is there for the stop strings.
_DROPPED_INPUTS = ("inputs_embeds", "tokenizer")
KNOWN_INPUTS = {
    *("cache", "attention_mask", "position_ids", "token_type_ids", *_DROPPED_INPUTS),
    *("encoder_outputs", "decoder_attention_mask", "decoder_position_ids"),
}
_LEAST_CAPACITY = 128
_LEAST_ENCODED = 32
# Most calls end long before their limit, so a cache has room for this many tokens, and then grows.
_FORESIGHT = 256


def _additive(mask: Any, dtype: torch.dtype) -> Any:
    """Attention would convert a bool mask in each layer."""
    if isinstance(mask, dict):
        return {kind: _additive(each, dtype) for kind, each in mask.items()}
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)


def _step(
    model: Any, tokens: Tensor, logits: Tensor, inputs: dict[str, Any], counts: list[Tensor]
) -> Tensor:
    given = model.prepare_inputs_for_generation(tokens[:, None], next_sequence_length=1, **inputs)
    if (name := _name_of(model, "attention_mask")) in given:
        given[name] = _additive(given[name], _own_cache(inputs["cache"]).layers[0].keys.dtype)
    logits.copy_(model(**given, return_dict=True).logits[:, -1])
    for count in counts:
        count.add_(1)
    return logits


def _own_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def is_the_users(cache: Any) -> bool:
    return hasattr(cache, "_is_user_defined")


def _name_of(model: Any, name: str) -> str:
    return f"decoder_{name}" if model.config.is_encoder_decoder else name


def _next_position(model: Any, inputs: dict[str, Any]) -> Any:
    """None if the model takes it from its cache."""
    if (positions := inputs.get(_name_of(model, "position_ids"))) is not None:
        return positions[..., -1:] + 1
    mask = inputs.get("decoder_attention_mask")
    # Whisper would count the whole mask, with the positions that are yet to come.
    if model.config.model_type == "whisper" and mask is not None:
        return mask.long().sum(-1, keepdim=True)
    return None


def can_take_over(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether the prompt has left keys and values of the usual kind in every layer."""
    cache = _own_cache(inputs["cache"])
    filled = cache.get_seq_length()
    mask = inputs.get(_name_of(model, "attention_mask"))
    tensors = [each for layer in cache.layers for each in (layer.keys, layer.values)]
    return (
        bool(tensors)
        and all(isinstance(each, Tensor) and each.dim() == 4 for each in tensors)
        and all(each.device.type == "kiln" for each in tensors)
        and all(layer.get_seq_length() == filled for layer in cache.layers)
        and (mask is None or mask.shape[1:] == (filled,))
    )


def _with_rounded_encoding(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Pads an encoder's output, so that texts of many lengths share a recording."""
    encoded, mask = inputs["encoder_outputs"], inputs.get("attention_mask")
    states = encoded.last_hidden_state
    length = states.shape[1]
    cross = inputs["cache"].cross_attention_cache
    if (
        model.main_input_name != "input_ids"
        or (mask is not None and mask.shape != states.shape[:2])
        or any(layer.get_seq_length() != length for layer in cross.layers)
    ):
        return {"cross": cross}
    # Always with some padding, since the model asks whether there is any.
    rounded = rounded_length(length + 1, _LEAST_ENCODED)
    mask = states.new_ones(states.shape[:2], dtype=torch.long) if mask is None else mask
    return {
        "cross": caches.padded_cache(cross, rounded),
        "attention_mask": placed(mask, 1, length, rounded),
        "encoder_outputs": type(encoded)(last_hidden_state=placed(states, 1, length, rounded)),
    }


class Decoder:
    """Its tensors are its own, so calls on several threads share nothing but recordings."""

    def __init__(
        self,
        model: Any,
        learner: Learner,
        inputs: dict[str, Any],
        ends: tuple[Tensor, Tensor],
        steps: int,
        may_change: bool,
    ) -> None:
        """`ends` are the tokens that each of at most `steps` reads, and the logits that it writes.
        Unless the model `may_change` between them, only the first checks it."""
        device = model.device
        tokens, self._logits = ends
        self._model, self._learner, self._may_change = model, learner, may_change
        self._given_tokens, self._tokens = tokens, tokens.to(device)
        growing = _own_cache(inputs["cache"])
        self._mirror = caches.Mirror(growing)
        self._is_watched = may_change and is_the_users(inputs["cache"])
        self._filled = int(growing.get_seq_length())
        self._start = self._filled
        self._end = self._filled + steps
        self._mask_name = _name_of(model, "attention_mask")
        self._counts = [torch.tensor(self._filled, device=device)]
        own = self._inputs = {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in sorted(inputs.items())
            if name not in _DROPPED_INPUTS and value is not None
        }
        if (position := _next_position(model, own)) is not None:
            name = _name_of(model, "position_ids")
            own[name] = position.clone(memory_format=torch.contiguous_format)
            self._counts.append(own[name])
        if (types := own.get("token_type_ids")) is not None:
            own["token_type_ids"] = types[:, -1:].clone(memory_format=torch.contiguous_format)
        self._replays = True
        self._cross = None
        if isinstance(inputs["cache"], EncoderDecoderCache):
            own |= _with_rounded_encoding(model, own)
            self._cross = own.pop("cross")
        self._make_room(growing)

    def _make_room(self, source: Any) -> None:
        filled, inputs = self._filled, self._inputs
        capacity = rounded_length(min(self._end, filled + _FORESIGHT), _LEAST_CAPACITY)
        self._fixed = cache = caches.fixed_cache(source, filled, capacity, self._counts[0])
        self._capacity = capacity
        # This frees the tensors that it had.
        self._mirror.show(cache, filled)
        inputs["cache"] = cache if self._cross is None else EncoderDecoderCache(cache, self._cross)
        # The causal mask hides the positions that are not yet filled.
        if (mask := inputs.get(self._mask_name)) is not None:
            inputs[self._mask_name] = placed(mask, 1, filled, capacity, fill=1)
        arguments = self._model, self._tokens, self._logits, inputs, self._counts
        self._step = Repeated(self._learner, _step, *arguments)
        self._step_as_written = functools.partial(_step, *arguments)

    def step(self) -> None:
        if self._filled == self._capacity:
            self._make_room(self._fixed)
        if self._tokens is not self._given_tokens:
            self._tokens.copy_(self._given_tokens)
        if self._may_change:
            self._step.check_again()
        (self._step if self._replays else self._step_as_written)()
        self._filled += 1
        if self._is_watched:
            self._mirror.show(self._fixed, self._filled)

    def stop_replaying(self) -> None:
        self._replays = False

    def follow_the_user(self) -> None:
        if self._is_watched:
            self._mirror.take_changes()

    @property
    def is_untried(self) -> bool:
        return self._filled == self._start

    def give_cache_back(self) -> None:
        self._mirror.show(self._fixed, self._filled, as_copy=True)


class PlainDecoder:
    """For an obstacle that appears only after the prompt. It decodes as transformers would."""

    is_untried = False

    def __init__(
        self,
        model: Any,
        inputs: dict[str, Any],
        outputs: Any,
        sequences: Callable[[], Tensor],
        logits: Tensor,
    ) -> None:
        self._model, self._inputs, self._sequences, self._logits = model, inputs, sequences, logits
        self._advance(outputs)

    def _advance(self, outputs: Any) -> None:
        model = self._model
        self._inputs |= model._update_model_kwargs_for_generation(
            outputs, self._inputs, is_encoder_decoder=model.config.is_encoder_decoder
        )

    def step(self) -> None:
        given = self._model.prepare_inputs_for_generation(
            self._sequences(), next_sequence_length=1, **self._inputs
        )
        outputs = self._model(**given, return_dict=True)
        self._advance(outputs)
        self._logits.copy_(outputs.logits[:, -1])

    def stop_replaying(self) -> None:
        """This decoder never replays."""

    def follow_the_user(self) -> None:
        """This decoder reads the user's cache directly."""

    def give_cache_back(self) -> None:
        """This decoder never took the cache over."""
