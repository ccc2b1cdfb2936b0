"""Observing a call costs many ordinary calls' time, so it rests while it brings nothing."""

from dataclasses import dataclass

from torch_kiln._replay.actions import Reason

# An observation counts as 1, and one that is refused as this much.
REFUSAL = 16
_LIMIT = 80
_LONGEST_REST = 8192
_NO_REASON = Reason("")


@dataclass
class Patience:
    spent: int = 0
    rest: int = 0  # calls
    next_rest: int = 32
    reason: Reason = _NO_REASON

    def spend(self, amount: int, reason: Reason) -> bool:
        """Whether a rest begins."""
        self.spent += amount
        if self.spent < _LIMIT:
            return False
        self.spent = _LIMIT - 2 * REFUSAL
        self.rest, self.next_rest = self.next_rest, min(4 * self.next_rest, _LONGEST_REST)
        self.reason = reason
        return True
