"""The demo's text, as characters.

text.txt was written for this demo by a language model. It repeats itself on purpose, so that a
few seconds of training are enough for samples that read like English.
"""

from importlib import resources

import torch


class Corpus:
    def __init__(self) -> None:
        text = resources.files("torch_kiln._demo").joinpath("text.txt").read_text(encoding="utf-8")
        self.alphabet = sorted(set(text))
        self.tokens = torch.tensor(self.encode(text))

    def encode(self, text: str) -> list[int]:
        return [self.alphabet.index(character) for character in text]

    def decode(self, tokens: list[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)

    def random_windows(self, count: int, length: int) -> torch.Tensor:
        windows = self.tokens.unfold(0, length, 1)
        return windows[torch.randint(len(windows), (count,))]
