"""What keeps a call of `generate()` in transformers' own loop. Each function gives a cause."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.modules import module as modules
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    LogitsProcessorList,
    PrefixConstrainedLogitsProcessor,
    StoppingCriteriaList,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils.generic import ModelOutput

from torch_kiln._extension import core
from torch_kiln._generation.decoder import KNOWN_INPUTS

# These methods see the growing inputs, which a replay does not have.
_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Whether a model's own version works without them, given its configuration and the longest length.
_HARMLESS_METHODS: dict[str, Callable[[Any, int], bool]] = {
    "WhisperForConditionalGeneration.prepare_inputs_for_generation": lambda _, __: True,
    "Phi3ForCausalLM.prepare_inputs_for_generation": (
        lambda config, length: length <= getattr(config, "original_max_position_embeddings", length)
    ),
}


def _is_of_transformers(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("transformers.")


def runs_users_code(part: object) -> bool:
    """Of a logits processor, a stopping criterion, or a list of them."""
    if type(part) in (list, LogitsProcessorList, StoppingCriteriaList):
        return any(map(runs_users_code, cast("list[object]", part)))
    return not _is_of_transformers(part) or isinstance(part, PrefixConstrainedLogitsProcessor)


def of_call(
    model: Any,
    input_ids: Tensor,
    *,
    generation_config: Any,
    logits_processor: object,
    stopping_criteria: object,
    streamer: object = None,
    synced_gpus: bool = False,
    **inputs: Any,
) -> str | None:
    config = generation_config
    if model.device.type != "kiln":
        return f"the model is on {model.device}"
    if not core.may_replay():
        return "it is part of a backward pass, a full graph or another recording"
    for option in ("output_attentions", "output_hidden_states", "is_assistant"):
        if getattr(config, option) or inputs.get(option):
            return f"it has {option}=True"
    if synced_gpus:
        return "it has synced_gpus=True"
    if input_ids.dim() != 2:
        return "its tokens have more than two dimensions"
    return _of_model(model, config.max_length) or _of_inputs(inputs) or of_hooks(model)


def _of_model(model: Any, max_length: int) -> str | None:
    name = type(model).__name__
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"{name} does not support a static cache"
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        return f"its attention is {attention}"
    if model.training and model.is_gradient_checkpointing:
        return "gradient checkpointing turns its cache off in training mode"
    for key in _LOOP_METHODS:
        method = getattr(model, key)
        is_harmless = _HARMLESS_METHODS.get(getattr(method, "__qualname__", ""))
        is_stock = getattr(method, "__func__", None) is getattr(GenerationMixin, key)
        if not (is_stock or (is_harmless and is_harmless(model.config, max_length))):
            return f"{name} has its own {key}()"
    return None


def _of_inputs(inputs: dict[str, Any]) -> str | None:
    if not inputs["use_cache"] or inputs.get("cache") is None:
        return "it uses no cache"
    for name, value in inputs.items():
        if not (name in KNOWN_INPUTS or value is None or isinstance(value, bool | int | str)):
            return f"it passes {name} to the model"
    encoded = inputs.get("encoder_outputs")
    if encoded is not None and (not isinstance(encoded, ModelOutput) or len(encoded) != 1):
        return "its encoder_outputs hold more than last_hidden_state"
    return _of_cache(inputs["cache"])


def _of_cache(cache: Any) -> str | None:
    if type(cache) is EncoderDecoderCache:
        return _of_cache(cache.self_attention_cache) or _of_cache(cache.cross_attention_cache)
    if type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}"
    if cache.offloading:
        return "its cache is offloaded"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"its cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "its cache records its past"
    return None


def of_hooks(model: nn.Module) -> str | None:
    """A replay would skip hooks and wrappers, which may not be pure."""
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return "all modules have a forward hook"
    # Naming the modules would take most of the time.
    found: list[Any] = [model]
    seen = {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if hooks and not all(map(_is_of_transformers, hooks)):
            return f"{_name_in(model, module)} has a forward hook"
        if "forward" in vars(module) or module._compiled_call_impl is not None:
            return f"the forward() of {_name_in(model, module)} was replaced or compiled"
    return None


def _name_in(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module) or "the model"
