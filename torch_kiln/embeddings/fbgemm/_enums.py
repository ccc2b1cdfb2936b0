"""FBGEMM's enums, with its values, since configurations store those."""

import enum
from typing import NamedTuple, Self

import torch


class _Parsed(enum.IntEnum):
    @classmethod
    def from_str(cls, key: str) -> Self:
        if key.upper() not in cls.__members__:
            raise ValueError(f"{key!r} names no {cls.__name__}")
        return cls[key.upper()]


class _Printed(enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


class EmbeddingLocation(_Parsed):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(enum.IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        return cls.CPU


class PoolingMode(_Parsed):
    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self != PoolingMode.NONE


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(enum.Enum):
    LRU = 0
    LFU = 1


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class EmbOptimType(_Printed):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"


class SparseType(_Printed):
    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> "SparseType":
        for member, own in FLOAT_TYPES.items():
            if own == dtype:
                return member
        raise ValueError(f"Kiln trains tables of float32, float16 and bfloat16, not of {dtype}")

    def as_dtype(self) -> torch.dtype:
        return FLOAT_TYPES.get(self, torch.uint8)

    def is_float(self) -> bool:
        return "fp" in self.value or self == SparseType.BF16

    def bit_rate(self) -> int:
        return int("".join(filter(str.isdigit, self.value)))


FLOAT_TYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
}
