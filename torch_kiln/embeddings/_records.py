"""Between the core's records, a row's weights followed by its state, and named tensors.

Records move a chunk at a time, so that no table has to fit in memory.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from torch_kiln._extension import core

# The names are those of torch.optim's own state.
STATE_NAMES = {
    "sgd": (),
    "adagrad": ("sum",),
    "rowwise_adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
}
_CHUNK_BYTES = 2**20
_INITIAL_BOUND = 0.01


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Field:
    """One tensor of a state dict, and the place of its rows in the records."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return _round_up(self.start + self.row_bytes, 4)

    def within(self, records: torch.Tensor) -> torch.Tensor:
        part = records[:, self.start : self.start + self.row_bytes].view(self.dtype)
        return part if len(self.shape) == 2 else part[:, 0]


class Layout:
    """The records of one table."""

    def __init__(self, table: int, rows: int, dim: int, dtype: torch.dtype, optimizer: str) -> None:
        self.table = table
        self.rows = rows
        self.weight = Field(f"tables.{table}.weight", (rows, dim), dtype, 0)
        self.fields = [self.weight]
        shape = (rows,) if optimizer == "rowwise_adagrad" else (rows, dim)
        for name in STATE_NAMES[optimizer]:
            key = f"tables.{table}.{name}"
            self.fields.append(Field(key, shape, torch.float32, self.fields[-1].end))
        self.record_bytes = self.fields[-1].end
        self.for_core = (rows, dim, self.weight.end, self.record_bytes - self.weight.end)

    def chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each stretch of rows, with one buffer for their records that starts as zeros."""
        length = min(self.rows, max(1, _CHUNK_BYTES // self.record_bytes))
        buffer = torch.zeros(length, self.record_bytes, dtype=torch.uint8, device="cpu")
        for first in range(0, self.rows, length):
            yield slice(first, first + length), buffer[: self.rows - first]


def initialize(tables: core.Tables, layouts: list[Layout], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    tables.set_progress(0, seed)
    # One buffer, since a new one for each chunk fragments the heap.
    drawn = torch.empty(0, dtype=torch.float32, device="cpu")
    for layout in layouts:
        for rows, records in layout.chunks():
            weights = layout.weight.within(records)
            # Drawn apart from the records, so that neither optimizer nor dtype changes the numbers.
            drawn.resize_(weights.shape)
            weights.copy_(drawn.uniform_(-_INITIAL_BOUND, _INITIAL_BOUND, generator=generator))
            tables.write(layout.table, rows.start, records)


def load(tables: core.Tables, layouts: list[Layout], tensors: Mapping[str, torch.Tensor]) -> None:
    """Fields that `tensors` lacks keep their values."""
    for layout in layouts:
        given = [field for field in layout.fields if field.key in tensors]
        for rows, records in layout.chunks() if given else ():
            if given != layout.fields:
                tables.read(layout.table, rows.start, records)
            for field in given:
                field.within(records).copy_(tensors[field.key].detach()[rows])
            tables.write(layout.table, rows.start, records)


def _pieces(
    tables: core.Tables, layouts: list[Layout], fields: Mapping[Field, object]
) -> Iterator[tuple[Field, slice, torch.Tensor]]:
    for layout in layouts:
        for rows, records in layout.chunks():
            tables.read(layout.table, rows.start, records)
            for field in layout.fields:
                if field in fields:
                    yield field, rows, field.within(records)


def copy_to_memory(
    tables: core.Tables, layouts: list[Layout], fields: list[Field]
) -> dict[str, torch.Tensor]:
    copies = {field: torch.empty(field.shape, dtype=field.dtype, device="cpu") for field in fields}
    for field, rows, values in _pieces(tables, layouts, copies):
        copies[field][rows] = values
    return {field.key: copy for field, copy in copies.items()}


def copy_to_file(
    tables: core.Tables, layouts: list[Layout], fields: list[Field], folder: Path
) -> dict[str, torch.Tensor]:
    """The tensors map a file without a name, which goes when they do."""
    starts, size = {}, 0
    for field in fields:
        starts[field] = size
        size += _round_up(field.shape[0] * field.row_bytes, 64)
    dense = torch.empty(0, dtype=torch.uint8, device="cpu")
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size)
        # Written past the mapping, so that the pages do not count as this process's memory.
        for field, rows, values in _pieces(tables, layouts, starts):
            file.seek(starts[field] + rows.start * field.row_bytes)
            dense.resize_(values.nbytes).view(field.dtype).view(values.shape).copy_(values)
            # DLPack, because numpy() would forbid the next resize.
            file.write(np.from_dlpack(dense).data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), size)
    return {
        field.key: torch.frombuffer(
            mapping, dtype=field.dtype, count=math.prod(field.shape), offset=start
        ).view(field.shape)
        for field, start in starts.items()
    }
