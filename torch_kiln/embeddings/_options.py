"""The constructor's arguments, checked."""

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from torch_kiln.embeddings._quantization import BITS
from torch_kiln.embeddings._records import STATE_NAMES

MAX_ROWS = 2**40
MAX_DIM = 2**20
MAX_NUMBERS = 2**56


def _whole(name: str, value: Any, least: int, most: int) -> int:  # noqa: ANN401
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number


def _one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def not_negative(name: str, value: float | torch.Tensor, below: float = math.inf) -> float:
    if not 0 <= float(value) < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}")
    return float(value)


@dataclass
class Options:
    """csrc/python/embedding.cpp reads these by name, and a pickle holds them."""

    specs: list[tuple[int, int]]
    feature_table_map: list[int]
    pooling: str
    optimizer: str
    eps: float
    betas: tuple[float, float]
    weight_decay: float
    deferred: bool
    dtype: torch.dtype
    cache_rows: int
    cache_policy: str
    bounds_check: str
    # Older pickles lack the rest.
    mmap: bool | None = None
    decoupled_weight_decay: bool = False
    stochastic_rounding: bool = True
    rank_local: bool = False

    def __post_init__(self) -> None:
        self._check_tables()
        _one_of("pooling", self.pooling, ["sum", "mean", "none"])
        _one_of("optimizer", self.optimizer, STATE_NAMES)
        _one_of("dtype", self.dtype, [torch.float32, torch.float16, torch.bfloat16, *BITS])
        if self.dtype in BITS and self.optimizer != "sgd":
            raise ValueError(f"tables of {self.dtype} are not trained, so they take no optimizer")
        _one_of("cache_policy", self.cache_policy, ["lru", "lfu"])
        _one_of(
            "bounds_check", self.bounds_check, ["error", "warn", "redirect", "redirect_quietly"]
        )
        _one_of("mmap", self.mmap, [None, True, False])
        self.eps = not_negative("eps", self.eps)
        self.weight_decay = not_negative("weight_decay", self.weight_decay)
        if len(self.betas) != 2:
            raise ValueError(f"betas must be two numbers, not {self.betas!r}")
        self.betas = (
            not_negative("betas[0]", self.betas[0], below=1),
            not_negative("betas[1]", self.betas[1], below=1),
        )
        self.cache_rows = _whole("cache_rows", self.cache_rows, 0, MAX_NUMBERS)
        if self.pooling == "none" and len(set(self.feature_dims)) > 1:
            raise ValueError(
                f'pooling="none" needs one dim for all features, not {self.feature_dims}'
            )

    def _check_tables(self) -> None:
        if not self.specs:
            raise ValueError("specs must have at least one table")
        for table, spec in enumerate(self.specs):
            if not isinstance(spec, Collection) or len(spec) != 2:
                raise ValueError(f"specs[{table}] must be (rows, dim), not {spec!r}")
        self.specs = [
            (
                _whole(f"the rows of table {table}", rows, 1, MAX_ROWS),
                _whole(f"the dim of table {table}", dim, 1, MAX_DIM),
            )
            for table, (rows, dim) in enumerate(self.specs)
        ]
        _whole("the number of weights", sum(rows * dim for rows, dim in self.specs), 1, MAX_NUMBERS)
        if not self.feature_table_map:
            raise ValueError("feature_table_map must have at least one feature")
        self.feature_table_map = [
            _whole(f"feature_table_map[{feature}]", table, 0, len(self.specs) - 1)
            for feature, table in enumerate(self.feature_table_map)
        ]

    @property
    def feature_dims(self) -> list[int]:
        return [self.specs[table][1] for table in self.feature_table_map]
