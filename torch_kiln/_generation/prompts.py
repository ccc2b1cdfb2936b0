"""Runs the model on a prompt, and replays that for a program whose prompts keep their shape."""

import collections
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from torch_kiln._extension import core
from torch_kiln._generation.decoder import is_the_users
from torch_kiln._replay.learner import Learner

# A recording costs as much as it saves in twenty calls, so only a common shape gets one.
_RECENT_CALLS = 4
_REPEATS = 2

_States = list[tuple[Tensor | None, Tensor | None]]


def _read(model: Any, prompt: Tensor, inputs: dict[str, Any]) -> tuple[Tensor, _States]:
    cache: Any = DynamicCache(config=model.config.get_text_config(decoder=True))
    given = model.prepare_inputs_for_generation(
        prompt, is_first_iteration=True, cache=cache, **inputs
    )
    logits = model(**given, return_dict=True).logits
    return logits[:, -1:], [(layer.keys, layer.values) for layer in cache.layers]


def _fill(cache: Any, states: _States, length: int) -> None:
    for layer, (keys, values) in zip(cache.layers, states, strict=True):
        if keys is not None:
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = length


class Prompts:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._recent = collections.deque[object](maxlen=_RECENT_CALLS)

    def read(self, model: Any, prompt: Tensor, config: Any, inputs: dict[str, Any]) -> Any:
        """Returns the model's outputs, with at least the last logits and the cache."""
        cache = inputs["cache"]
        is_simple = (
            type(cache) is DynamicCache
            and not is_the_users(cache)
            and prompt.device == model.device
            and inputs.get("inputs_embeds") is None
            and config.prefill_chunk_size is None
        )
        shape = prompt.shape, inputs.get("attention_mask") is None, core.ambient_state()
        if is_simple and self._recent.count(shape) >= _REPEATS:
            given = {name: inputs[name] for name in sorted(inputs.keys() - {"cache", "tokenizer"})}
            result: Any = self._learner.replay_and_log(_read, (model, prompt, given), {})
            _fill(cache, result[1], prompt.shape[1])
            outputs = {"logits": result[0], "cache": cache}
        else:
            outputs = model._prefill(prompt, config, inputs)
        if is_simple and outputs.get("cache") is cache:
            self._recent.append(shape)
        return outputs
