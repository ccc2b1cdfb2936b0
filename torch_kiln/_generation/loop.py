"""Greedy search and sampling. Each token takes two replays (model, choice) and one host read."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from torch_kiln._explain import calls
from torch_kiln._extension import core
from torch_kiln._generation import rules
from torch_kiln._generation.decoder import Decoder, PlainDecoder, can_take_over, is_the_users
from torch_kiln._generation.obstacles import of_hooks, runs_users_code
from torch_kiln._generation.prompts import Prompts
from torch_kiln._generation.stopping import Endings
from torch_kiln._regions import step
from torch_kiln._replay.learner import Learner, ReplayWarning
from torch_kiln._replay.repetition import Repeated

_History = tuple[Tensor, ...] | None


class Recordings:
    """The recordings of one model. The choice has its own, so new settings reuse the model's."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.prompts = Prompts(Learner(f"the prompt of {name}", "its call", step()))
        self.forward = Learner(name, "its call", step())
        self.choice = Learner(f"the choice of a token in {name}", "its call", step())

    def report(self, cause: str) -> None:
        line = core.user_line()
        calls.log(self._name, False, cause, line)
        text = f"kiln: {self._name} was not replayed, because {cause}, at {line}"
        warnings.warn(text, ReplayWarning, stacklevel=1)


class _Search:
    """Little of this runs for an ordinary token: the weights have pushed all code out of the
    processor's caches, so each line costs many times what it usually does."""

    def __init__(
        self, learner: Learner, prompt: Tensor, processors: list[Any], endings: Endings, config: Any
    ) -> None:
        self.progress = rules.Progress(
            prompt.new_full((len(prompt),), -1, dtype=torch.long),
            torch.tensor(prompt.shape[1], device=prompt.device),
        )
        is_detailed = config.return_dict_in_generate
        self.scores: _History = () if is_detailed and config.output_scores else None
        self.logits: _History = () if is_detailed and config.output_logits else None
        self._learner, self._endings, self._padding = learner, endings, config._pad_token_tensor
        # New tokens stay on the host until they are needed as a tensor.
        self._sequences, self._pending = prompt, list[list[int]]()
        self._is_single = len(prompt) == 1
        # For a prompt on the CPU, transformers chooses there, with the CPU's random numbers.
        self._is_on_device = prompt.device.type == "kiln"
        as_written, self._ruled, self._pick = rules.split(
            processors, bool(config.do_sample), self.scores is not None, self._is_on_device
        )
        self._as_written: Any = LogitsProcessorList(as_written)
        self._needs_copy = bool(as_written) or self.logits is not None or not self._is_on_device
        self._choose: Callable[[], Tensor] | None = None

    def sequences(self) -> Tensor:
        if self._pending:
            columns = torch.tensor(self._pending, device=self._sequences.device)
            self._sequences, self._pending = torch.cat([self._sequences, columns.T], 1), []
        return self._sequences

    def _process(self, logits: Tensor) -> Tensor:
        scores = logits.to(self._sequences.device, copy=True)
        if self.logits is not None:
            self.logits += (scores,)
        processed: Tensor = self._as_written(self.sequences(), scores)
        return processed

    def _prepare_choice(self, logits: Tensor) -> Callable[[], Tensor]:
        scores = self._input = self._process(logits).clone() if self._needs_copy else logits
        ruled = rules.rules_of(self._ruled, scores, self.sequences())
        arguments = scores, self.progress, ruled, self._pick, self.scores is not None
        if self._is_on_device:
            return Repeated(self._learner, rules.choose, *arguments)
        return functools.partial(rules.choose, *arguments)

    def add_token(self, logits: Tensor) -> list[int]:
        """`logits` is the same tensor each time."""
        if self._choose is None:
            self._choose = self._prepare_choice(logits)
        elif self._needs_copy:
            self._input.copy_(self._process(logits))
        scores = self._choose()
        if self.scores is not None:
            self.scores += (scores,)

        endings, last = self._endings, self.progress.tokens
        if endings.pads and True in endings.have_ended:
            have_ended = torch.tensor(endings.have_ended, device=last.device)
            last.copy_(torch.where(have_ended, self._padding.to(last.device), last))
        tokens = [int(last)] if self._is_single else last.tolist()
        self._pending.append(tokens)
        endings.note_tokens(tokens)
        if endings.others:
            endings.ask_others(self.sequences(), self.scores)
        return tokens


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
    endings = Endings(stopping_criteria, *prompt.shape)
    search = _Search(recordings.choice, prompt, logits_processor, endings, config)
    # The user's code between two tokens may change the model.
    may_change = runs_users_code([*logits_processor, *stopping_criteria])
    is_cache_seen = config.return_dict_in_generate or is_the_users(inputs["cache"])

    outputs = recordings.prompts.read(model, prompt, config, inputs)
    logits = outputs["logits"][:, -1].float().clone(memory_format=torch.contiguous_format)
    steps = endings.room - 1
    decoder: Decoder | PlainDecoder
    if steps > 0 and outputs.get("cache") is inputs["cache"] and can_take_over(model, inputs):
        ends = search.progress.tokens, logits
        decoder = Decoder(model, recordings.forward, inputs, ends, steps, may_change)
    else:
        decoder = PlainDecoder(model, inputs, outputs, search.sequences, logits)
        if steps > 0:
            recordings.report("the prompt has not filled each layer of its cache alike")
    del outputs
    try:
        while True:
            tokens = search.add_token(logits)
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))
            if may_change:
                decoder.follow_the_user()
            if endings.is_over:
                break
            if may_change and (cause := of_hooks(model)):
                recordings.report(cause)
                decoder.stop_replaying()
            try:
                decoder.step()
            except Exception as error:
                # Some models claim to support a static cache and do not. Any other error will
                # recur.
                if not decoder.is_untried:
                    raise
                decoder.give_cache_back()
                decoder = PlainDecoder(model, inputs, {}, search.sequences, logits)
                decoder.step()
                recordings.report(f"a static cache makes it raise {error!r}")
    finally:
        if is_cache_seen:
            decoder.give_cache_back()
    if streamer is not None:
        streamer.end()

    sequences = search.sequences()
    endings.remind(sequences)
    if not config.return_dict_in_generate:
        return sequences
    is_encoded = model.config.is_encoder_decoder
    output: Any = GenerateEncoderDecoderOutput if is_encoded else GenerateDecoderOnlyOutput
    return output(
        sequences=sequences, scores=search.scores, logits=search.logits, cache=inputs["cache"]
    )
