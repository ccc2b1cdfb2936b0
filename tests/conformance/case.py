"""One check of one entry of a database, and whether it is expected to fail."""

import fnmatch
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Case:
    database: str
    name: str
    entry: object
    check: Callable
    dtype: torch.dtype

    def __str__(self):
        return f"{self.name} {self.check.__name__} {str(self.dtype).removeprefix('torch.')}"

    def run(self, limit=None):
        """The number of samples compared, of about `limit` at most. Raises on a failure."""
        return self.check(self.entry, self.dtype, limit)

    @property
    def known_failure(self):
        """Its reason, or None."""
        for columns, reason in known_failures():
            pairs = zip(str(self).split(), columns, strict=True)
            if all(any(fnmatch.fnmatch(word, each) for each in column) for word, column in pairs):
                return reason
        return None

    @property
    def must_fail(self):
        return self.known_failure is not None and not self.known_failure.startswith("on some CPUs")


@functools.cache
def known_failures():
    lines = Path(__file__).with_name("expected_failures.txt").read_text().splitlines()
    entries = (line.partition(": ") for line in lines if line and not line.startswith("#"))
    return [([column.split(",") for column in key.split()], reason) for key, _, reason in entries]


def thin(samples, limit):
    samples = list(samples)
    return samples if limit is None else samples[:: max(1, len(samples) // limit)]
