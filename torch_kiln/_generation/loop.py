"""Greedy search and sampling. A token is two replays, of the model and the choice, and one read."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from torch_kiln._generation import rules
from torch_kiln._generation.decoder import Decoder, PlainDecoder, can_take_over
from torch_kiln._generation.obstacles import is_of_transformers
from torch_kiln._generation.stopping import Endings
from torch_kiln._regions import step
from torch_kiln._replay import replaying
from torch_kiln._replay.learner import Learner


class Recordings:
    """Of one model. The choice has its own, so other settings do not record the model again."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.forward = Learner(name, "its call", step())
        self.choose = replaying(rules.choose, f"the choice of a token in {name}", step())


@dataclass
class _Sequences:
    """New tokens stay on the host until somebody wants them as a tensor."""

    _tensor: Tensor
    _pending: list[list[int]] = field(default_factory=list)

    def __len__(self) -> int:
        return self._tensor.shape[1] + len(self._pending)

    def append(self, tokens: list[int]) -> None:
        self._pending.append(tokens)

    def tensor(self) -> Tensor:
        if self._pending:
            columns = torch.tensor(self._pending, device=self._tensor.device)
            self._tensor, self._pending = torch.cat([self._tensor, columns.T], 1), []
        return self._tensor


class _Search:
    def __init__(
        self,
        recordings: Recordings,
        prompt: Tensor,
        processors: list[Any],
        criteria: list[Any],
        config: Any,
    ) -> None:
        self.sequences = _Sequences(prompt)
        self.endings = Endings(criteria, len(prompt))
        self.progress = rules.Progress(
            prompt.new_full((len(prompt),), -1, dtype=torch.long),
            torch.tensor(prompt.shape[1], device=prompt.device),
        )
        is_detailed = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = (
            () if is_detailed and config.output_scores else None
        )
        self.logits: tuple[Tensor, ...] | None = (
            () if is_detailed and config.output_logits else None
        )
        self._config = config
        self._device = prompt.device
        # For a prompt on the CPU, transformers chooses there, with the CPU's random numbers.
        is_on_device = prompt.device.type == "kiln"
        self._choose = recordings.choose if is_on_device else rules.choose
        as_written, self._ruled, self._pick = rules.split(
            processors, bool(config.do_sample), self.scores is not None, is_on_device
        )
        self._as_written = LogitsProcessorList(as_written)
        self._rules: tuple[rules.Rule, ...] | None = None

    def add_token(self, logits: Tensor) -> list[int]:
        scores = logits.to(self._device)
        if self.logits is not None:
            self.logits += (scores,)
        if self._as_written:
            scores = self._as_written(self.sequences.tensor(), scores)
        if self._rules is None:
            self._rules = rules.rules_of(self._ruled, scores, self.sequences.tensor())
        kept = self._choose(scores, self.progress, self._rules, self._pick, self.scores is not None)
        if self.scores is not None and kept is not None:
            self.scores += (kept,)

        endings, last = self.endings, self.progress.tokens
        if endings.pads and True in endings.have_ended:
            have_ended = torch.tensor(endings.have_ended, device=self._device)
            last.copy_(
                torch.where(have_ended, self._config._pad_token_tensor.to(last.device), last)
            )
        tokens: list[int] = last.tolist()
        self.sequences.append(tokens)
        endings.note_tokens(tokens)
        if endings.others:
            endings.ask_others(self.sequences.tensor(), self.scores)
        return tokens

    @property
    def is_over(self) -> bool:
        return all(self.endings.have_ended) or len(self.sequences) >= self.endings.max_length


def decode(
    model: Any,
    recordings: Recordings,
    prompt: Tensor,
    *,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    streamer: Any = None,
    synced_gpus: bool = False,
    **inputs: Any,
) -> Any:
    """Its arguments and its result are those of transformers' loop."""
    config = generation_config
    search = _Search(recordings, prompt, logits_processor, stopping_criteria, config)
    # The user's code between two tokens may change the model.
    may_change = not all(
        is_of_transformers(each) for each in (*logits_processor, *stopping_criteria)
    )
    is_cache_seen = config.return_dict_in_generate or getattr(
        inputs["cache"], "_is_user_defined", False
    )

    outputs = model._prefill(prompt, config, inputs)
    logits = outputs.logits[:, -1].to(torch.float32, copy=True)
    steps = search.endings.max_length - prompt.shape[1] - 1
    tokens = search.progress.tokens
    decoder: Decoder | PlainDecoder
    if steps > 0 and outputs.get("cache") is inputs["cache"] and can_take_over(model, inputs):
        decoder = Decoder(model, recordings.forward, inputs, tokens, steps, may_change)
    else:
        decoder = PlainDecoder(model, inputs, outputs, search.sequences.tensor)
    del outputs
    try:
        while True:
            chosen = search.add_token(logits)
            if streamer is not None:
                streamer.put(torch.tensor(chosen, device="cpu"))
            if search.is_over:
                break
            logits = decoder.next_logits()
    finally:
        if is_cache_seen:
            decoder.give_cache_back()
    if streamer is not None:
        streamer.end()

    sequences = search.sequences.tensor()
    search.endings.remind(sequences)
    if not config.return_dict_in_generate:
        return sequences
    is_encoded = model.config.is_encoder_decoder
    output: Any = GenerateEncoderDecoderOutput if is_encoded else GenerateDecoderOnlyOutput
    return output(
        sequences=sequences, scores=search.scores, logits=search.logits, cache=inputs["cache"]
    )
