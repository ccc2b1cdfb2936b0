"""Converts between the core's records (a row's weights, then its state) and named tensors.

Records move a chunk at a time, so that no table has to fit in memory.
"""

import itertools
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from torch_kiln._extension import core
from torch_kiln.embeddings import _quantization

# The names are those of torch.optim's own state.
STATE_NAMES = {
    "sgd": (),
    "adagrad": ("sum",),
    "rowwise_adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
}
_CHUNK_BYTES = 2**20
_INITIAL_BOUND = 0.01

# Gives the weights of some rows of a table. Calls go through the tables and their rows in order.
Source = Callable[[int, range], torch.Tensor]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Field:
    """One tensor of a state dict, and the place of its rows in the records."""

    table: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int

    @property
    def key(self) -> str:
        return f"tables.{self.table}.{self.name}"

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
        self.bits = bits = _quantization.BITS.get(dtype)
        self.weight = Field(table, "weight", (rows, dim), torch.float32 if bits else dtype, 0)
        # What the records hold in place of `weight`.
        self.weight_fields = [self.weight]
        if bits:
            self.weight_fields = [
                Field(table, "scale", (rows,), torch.float32, 0),
                Field(table, "bias", (rows,), torch.float32, 4),
                Field(table, f"int{bits}_codes", (rows, -(-dim * bits // 8)), torch.uint8, 8),
            ]
        self.fields = list(self.weight_fields)
        weight_bytes = self.fields[-1].end
        shape = (rows,) if optimizer == "rowwise_adagrad" else (rows, dim)
        for name in STATE_NAMES[optimizer]:
            self.fields.append(Field(table, name, shape, torch.float32, self.fields[-1].end))
        self.record_bytes = self.fields[-1].end
        self.for_core = (rows, dim, weight_bytes, self.record_bytes - weight_bytes)

    def encode(self, weights: torch.Tensor, first_row: int) -> list[torch.Tensor]:
        """The values of `weight_fields`."""
        if not self.bits:
            return [weights]
        return _quantization.quantize(weights, self.bits, self.weight.key, first_row)

    def decode(self, values: list[torch.Tensor]) -> torch.Tensor:
        if not self.bits:
            return values[0]
        scale, bias, codes = values
        return _quantization.dequantize(scale, bias, codes, self.bits, self.weight.shape[1])

    def encode_all(self, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        if weights.shape != self.weight.shape:
            raise ValueError(
                f"{self.weight.key} must be a tensor of shape {list(self.weight.shape)}, not of "
                f"{list(weights.shape)}"
            )
        chunks = [self.encode(weights.detach()[rows], rows.start) for rows, _ in self.chunks()]
        values = map(torch.cat, zip(*chunks, strict=True))
        return {field.key: each for field, each in zip(self.weight_fields, values, strict=True)}

    def chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each chunk of rows, with one buffer for their records that starts as zeros."""
        length = min(self.rows, max(1, _CHUNK_BYTES // self.record_bytes))
        buffer = torch.zeros(length, self.record_bytes, dtype=torch.uint8, device="cpu")
        for first in range(0, self.rows, length):
            yield slice(first, first + length), buffer[: self.rows - first]


def views(tables: core.Tables, layout: Layout) -> list[torch.Tensor]:
    """Views of the fields of a table in RAM, where the optimizer state is stored separately."""
    weights, states = (
        part.view(layout.rows, len(part) // layout.rows) for part in tables.memory_of(layout.table)
    )
    weight, *others = layout.fields
    moved = [replace(field, start=field.start - weight.end) for field in others]
    return [weight.within(weights), *(field.within(states) for field in moved)]


def random_weights(specs: list[tuple[int, int]], seed: int) -> Source:
    """One stream runs through all tables, so no dtype, optimizer or sharding changes a weight."""
    generator = torch.Generator().manual_seed(seed)
    starts = [0, *itertools.accumulate(rows * dim for rows, dim in specs)]
    # One buffer, since a new one for each chunk fragments the heap.
    drawn = torch.empty(0, dtype=torch.float32, device="cpu")
    position = 0

    def draw(count: int) -> torch.Tensor:
        nonlocal position
        position += count
        return drawn.resize_(count).uniform_(-_INITIAL_BOUND, _INITIAL_BOUND, generator=generator)

    def source(table: int, rows: range) -> torch.Tensor:
        dim = specs[table][1]
        while (skipped := starts[table] + rows.start * dim - position) > 0:
            draw(min(skipped, _CHUNK_BYTES))
        return draw(len(rows) * dim).view(-1, dim)

    return source


def stored_weights(tables: core.Tables, layouts: list[Layout], held: list[range]) -> Source:
    def source(table: int, rows: range) -> torch.Tensor:
        layout = layouts[table]
        records = torch.empty(len(rows), layout.record_bytes, dtype=torch.uint8, device="cpu")
        tables.read(table, rows.start - held[table].start, records)
        return layout.decode([field.within(records) for field in layout.weight_fields])

    return source


def fill(tables: core.Tables, layouts: list[Layout], held: list[range], source: Source) -> None:
    """Write every record, with a state of zeros. `held` has the source's rows for each table."""
    for layout, own in zip(layouts, held, strict=True):
        for rows, records in layout.chunks():
            if own:
                values = layout.encode(source(layout.table, own[rows]), own[rows].start)
                for field, each in zip(layout.weight_fields, values, strict=True):
                    field.within(records).copy_(each)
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
    """The tensors map an unnamed file, which is deleted when they are freed."""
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
