"""transformers' logits processors, as rules whose operators do not depend on the length."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from torch_kiln._extension import core

# A function, and the arguments that follow its usual ones.
Rule = tuple[Any, ...]
_NO_END = 2**62


@dataclass
class Progress:
    tokens: Tensor  # the last of each row
    length: Tensor  # of the sequences


def _ids(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], device=scores.device)


def _is_within(length: Tensor, span: Tensor) -> Tensor:
    return (length >= span[0]) & (length < span[1])


def _ban(scores: Tensor, progress: Progress, is_named: Tensor, span: Tensor) -> Tensor:
    return scores.masked_fill(is_named & _is_within(progress.length, span), -math.inf)


def _force(scores: Tensor, progress: Progress, is_named: Tensor, span: Tensor) -> Tensor:
    forced = torch.zeros_like(scores).masked_fill(~is_named, -math.inf)
    return torch.where(_is_within(progress.length, span), forced, scores)


def _penalize(scores: Tensor, progress: Progress, was_seen: Tensor, penalty: float) -> Tensor:
    was_seen |= _ids(scores) == progress.tokens[:, None]
    lowered = torch.where(scores < 0, scores * penalty, scores / penalty)
    return torch.where(was_seen, lowered, scores)


def _divide(scores: Tensor, _: Progress, temperature: float) -> Tensor:
    return scores / temperature


def _normalize(scores: Tensor, _: Progress) -> Tensor:
    return scores.log_softmax(-1)


@dataclass
class _Start:
    """The first scores of a call, and the prompt."""

    scores: Tensor
    prompt: Tensor

    def between(self, rule: Callable[..., Tensor], ids: Any, first: int, end: int) -> Rule:
        """A rule about some tokens, for some lengths."""
        width, device = self.scores.shape[1], self.scores.device
        named = torch.as_tensor(ids).flatten().tolist()
        is_named = torch.zeros(width, dtype=torch.bool)
        # transformers ignores a banned token that has no score, and indexes by a forced one.
        is_named[[each for each in named if rule is _force or 0 <= each < width]] = 1
        return rule, is_named.to(device), torch.tensor([first, end], device=device)

    def at(self, rule: Callable[..., Tensor], ids: Any, length: int) -> Rule:
        # A length that has passed is never met, whatever its tokens.
        return self.between(rule, ids if length >= self.prompt.shape[1] else [], length, length + 1)

    def seen(self) -> Tensor:
        rows, width = self.scores.shape
        # The last column takes tokens that have no score.
        marks = self.scores.new_zeros(rows, width + 1, dtype=torch.bool)
        return marks.scatter(1, self.prompt.long().clamp(max=width), True)[:, :width].clone()


_RULES: dict[type, Callable[[Any, _Start], Rule]] = {
    stock.RepetitionPenaltyLogitsProcessor: lambda it, start: (_penalize, start.seen(), it.penalty),
    stock.MinLengthLogitsProcessor: (
        lambda it, start: start.between(_ban, it.eos_token_id, 0, it.min_length)
    ),
    stock.MinNewTokensLengthLogitsProcessor: lambda it, start: start.between(
        _ban, it.eos_token_id, 0, it.prompt_length_to_skip + it.min_new_tokens
    ),
    stock.SuppressTokensLogitsProcessor: (
        lambda it, start: start.between(_ban, it.suppress_tokens, 0, _NO_END)
    ),
    stock.SuppressTokensAtBeginLogitsProcessor: (
        lambda it, start: start.at(_ban, it.begin_suppress_tokens, it.begin_index)
    ),
    stock.ForcedBOSTokenLogitsProcessor: lambda it, start: start.at(_force, it.bos_token_id, 1),
    stock.ForcedEOSTokenLogitsProcessor: (
        lambda it, start: start.at(_force, it.eos_token_id, it.max_length - 1)
    ),
    stock.TemperatureLogitsWarper: lambda it, _: (_divide, it.temperature),
    stock.LogitNormalization: lambda _, __: (_normalize,),
}
# In the order in which a draw applies them, each with the arguments that it sets.
_FILTERS: dict[type, Callable[[Any], dict[str, float]]] = {
    stock.TopKLogitsWarper: lambda it: {"top_k": it.top_k},
    stock.TopPLogitsWarper: lambda it: {"mass": 1 - it.top_p, "min_kept": it.min_tokens_to_keep},
    stock.MinPLogitsWarper: lambda it: {"min_p": it.min_p},
}
_NO_FILTERS = {"top_k": 2**31, "mass": 0.0, "min_kept": 1, "min_p": 0.0}


def _is_usual(processor: Any) -> bool:
    return (
        getattr(processor, "filter_value", -math.inf) == -math.inf
        and getattr(processor, "prompt_ignore_length", None) is None
        and (type(processor) is not stock.MinPLogitsWarper or processor.min_tokens_to_keep == 1)
    )


def _best(scores: Tensor) -> Tensor:
    return scores.argmax(-1)


def _draw(scores: Tensor) -> Tensor:
    return scores.softmax(-1).multinomial(1)[:, 0]


def _draw_likely(scores: Tensor, *filters: float) -> Tensor:
    tokens: Tensor = torch.ops._kiln._draw_likely(scores, *filters)
    return tokens


def split(
    processors: list[Any], samples: bool, keeps_scores: bool, is_on_device: bool
) -> tuple[list[Any], list[Any], Rule]:
    """Splits the processors into those that run in Python, the later ones that have rules, and the
    pick of a token.

    A pick that absorbs the last filters never materializes their scores.
    """
    rest, filters = list(processors), dict[str, float]()
    # The operator that absorbs them has only a CPU kernel.
    if samples and is_on_device and not keeps_scores and core.native_device().type == "cpu":
        for kind, arguments_of in reversed(_FILTERS.items()):
            if rest and type(rest[-1]) is kind and _is_usual(rest[-1]):
                filters |= arguments_of(rest.pop())
    ruled: list[Any] = []
    while is_on_device and rest and type(rest[-1]) in _RULES and _is_usual(rest[-1]):
        ruled.insert(0, rest.pop())
    if filters:
        return rest, ruled, (_draw_likely, *(_NO_FILTERS | filters).values())
    return rest, ruled, (_draw if samples else _best,)


def rules_of(processors: list[Any], scores: Tensor, prompt: Tensor) -> tuple[Rule, ...]:
    start = _Start(scores, prompt)
    return tuple(_RULES[type(each)](each, start) for each in processors)


def choose(
    scores: Tensor, progress: Progress, rules: tuple[Rule, ...], pick: Rule, keeps_scores: bool
) -> Tensor:
    """Puts the next tokens in `progress`. Returns their scores if it keeps them."""
    if rules or pick[0] is _draw_likely:
        scores = scores.float()
    for rule, *arguments in rules:
        scores = rule(scores, progress, *arguments)
    progress.tokens.copy_(pick[0](scores, *pick[1:]))
    progress.length.add_(1)
    return scores.clone() if keeps_scores else progress.tokens
