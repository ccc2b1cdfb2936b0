"""One check of one entry of a database, and what is expected of it."""

import fnmatch
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.conformance.compare import bounded_by
from tests.support import is_on_gpu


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
        with bounded_by(self.error_bound):
            return self.check(self.entry, self.dtype, limit)

    def _entry_in(self, table):
        for columns, text in read_table(table):
            pairs = zip(str(self).split(), columns, strict=True)
            if all(any(fnmatch.fnmatch(word, each) for each in column) for word, column in pairs):
                return text
        return None

    @property
    def known_failure(self):
        """Its reason, or None."""
        on_gpu = self._entry_in("expected_failures_cuda.txt") if is_on_gpu() else None
        return self._entry_in("expected_failures.txt") or on_gpu

    @property
    def error_bound(self):
        """As a share of the float64 result's largest element, or None."""
        entry = self._entry_in("error_bounds.txt")
        return entry and 2.0 ** -int(entry.partition(",")[0])


@functools.cache
def read_table(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    entries = (line.partition(": ") for line in lines if line and not line.startswith("#"))
    return [([column.split(",") for column in key.split()], text) for key, _, text in entries]


def thin(samples, limit):
    samples = list(samples)
    return samples if limit is None else samples[:: max(1, len(samples) // limit)]
