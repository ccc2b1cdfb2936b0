"""Chats with SmolLM2-135M-Instruct on the kiln device, in 16, 8 or 4 bits.

All that it asks of Kiln is `torch_kiln.device()` and `torch_kiln.replay_generation()`. It needs
transformers, and torchao for fewer than 16 bits. It downloads the model (270 MB) on first use.
An empty line or Ctrl-D ends the chat.
"""

import argparse
import time
from collections.abc import Iterator, Sequence

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TextStreamer,
)

import torch_kiln

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(bits: int) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    if bits < 16:
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        # Plain rounding to four bits leaves so small a model unable to answer.
        int4, int8 = PrototypeInt4WeightOnlyConfig(32, "hqq"), Int8WeightOnlyConfig()
        quantize_(model.model.layers, int4 if bits == 4 else int8)
        # Four bits cost the head much accuracy. The embedding shares its weight.
        quantize_(model, int8, filter_fn=lambda _, name: name == "lm_head")
        model.model.embed_tokens.weight = model.lm_head.weight
    model.to(torch_kiln.device())
    # Gives back the memory of the weights as they were loaded.
    torch.accelerator.empty_cache()
    return torch_kiln.replay_generation(model)


class Chat:
    """Each turn reads only what the cache of the earlier turns lacks."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.messages: list[dict[str, str]] = []
        self.cache = DynamicCache()
        self.cached: list[int] = []

    def answer(self, question: str, max_tokens: int, temperature: float) -> int:
        """Prints the answer as it comes, and returns the number of its tokens."""
        self.messages.append({"role": "user", "content": question})
        prompt = self._prompt(self.model.config.max_position_embeddings - max_tokens)
        # An answer's text need not split into the tokens that it came from.
        pairs = enumerate(zip(prompt[:-1], self.cached, strict=False))
        shared = next((at for at, (new, old) in pairs if new != old), len(prompt) - 1)
        self.cache.crop(min(0, shared - len(self.cached)))

        sampling = {"do_sample": True, "temperature": temperature, "top_p": 0.9}
        ids = torch.tensor([prompt], device=self.model.device)
        (tokens,) = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=self.cache,
            max_new_tokens=max_tokens,
            streamer=TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
            **(sampling if temperature > 0 else {"do_sample": False}),
        ).tolist()
        self.cached = tokens[:-1]
        text = self.tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        self.messages.append({"role": "assistant", "content": text})
        return len(tokens) - len(prompt)

    def _prompt(self, limit: int) -> list[int]:
        """Forgets the oldest turns until the rest fits."""
        while True:
            encoded = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)
            if len(encoded["input_ids"]) <= limit or len(self.messages) == 1:
                return encoded["input_ids"][-limit:]
            del self.messages[:2]


def typed_questions() -> Iterator[str]:
    try:
        while question := input("> ").strip():
            yield question
    except EOFError:
        print()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="ask these in turn, instead of reading lines")
    parser.add_argument("--bits", type=int, choices=(16, 8, 4), default=8, help="of a weight")
    parser.add_argument("--max-tokens", type=int, default=256, help="of an answer, up to 4096")
    parser.add_argument("--temperature", type=float, default=0.2, help="0 takes the best token")
    arguments = parser.parse_args(argv)
    if not 1 <= arguments.max_tokens <= 4096:
        parser.error(f"--max-tokens must be from 1 to 4096, not {arguments.max_tokens}")
    if not arguments.temperature >= 0:
        parser.error(f"--temperature must be at least 0, not {arguments.temperature}")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    chat = Chat(load(arguments.bits), AutoTokenizer.from_pretrained(MODEL))
    for question in arguments.questions or typed_questions():
        start = time.perf_counter()
        count = chat.answer(question, arguments.max_tokens, arguments.temperature)
        print(f"[{count} tokens, {count / (time.perf_counter() - start):.0f} a second]\n")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print()
