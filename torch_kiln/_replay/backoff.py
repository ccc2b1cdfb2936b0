"""Observing a call is many times slower than running it, so unproductive attempts back off."""

from dataclasses import dataclass

from torch_kiln._replay.actions import Reason

# An observation counts as 1, and one that is refused as this much.
REFUSAL = 16
_LIMIT = 80
_LONGEST_PAUSE = 8192
_NO_REASON = Reason("")


@dataclass
class Backoff:
    spent: int = 0
    pause: int = 0  # calls
    next_pause: int = 32
    reason: Reason = _NO_REASON

    def spend(self, amount: int, reason: Reason) -> bool:
        """Returns whether a pause begins."""
        self.spent += amount
        if self.spent < _LIMIT:
            return False
        self.spent = _LIMIT - 2 * REFUSAL
        self.pause, self.next_pause = self.next_pause, min(4 * self.next_pause, _LONGEST_PAUSE)
        self.reason = reason
        return True
