"""Which rows have ended. The host reads each token anyway, so it checks the usual criteria."""

from typing import Any

from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList


class Endings:
    def __init__(self, criteria: list[Any], rows: int, length: int) -> None:
        self.have_ended = [False] * rows
        self.is_over = False
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self.others = StoppingCriteriaList()
        self._last_tokens: set[int] = set()
        self._limits = []
        for each in criteria:
            if type(each) is EosTokenCriteria:
                self._last_tokens.update(each.eos_token_id.flatten().tolist())
            elif type(each) is MaxLengthCriteria:
                self._limits.append(each)
            else:
                self.others.append(each)
        # For new tokens.
        self.room: int = min((each.max_length for each in self._limits), default=2**62) - length

    def note_tokens(self, tokens: list[int]) -> None:
        self.room -= 1
        self.is_over = self.room <= 0
        if not self._last_tokens.isdisjoint(tokens):
            self._note([each in self._last_tokens for each in tokens])

    def ask_others(self, sequences: Tensor, scores: object) -> None:
        self._note(self.others(sequences, scores).tolist())

    def _note(self, endings: list[bool]) -> None:
        self.have_ended = [old or new for old, new in zip(self.have_ended, endings, strict=True)]
        self.is_over |= all(self.have_ended)

    def remind(self, sequences: Tensor) -> None:
        """transformers says so when a sequence has outgrown the model's positions."""
        for each in self._limits:
            each(sequences[:, :-1], None)
