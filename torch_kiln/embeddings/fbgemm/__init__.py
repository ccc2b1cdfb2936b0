"""The names that programs import from FBGEMM to train embedding tables, on Kiln's tables."""

from torch_kiln.embeddings.fbgemm._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
    WeightDecayMode,
)
from torch_kiln.embeddings.fbgemm._module import SplitTableBatchedEmbeddingBagsCodegen

OptimType = EmbOptimType

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "EmbOptimType",
    "EmbeddingLocation",
    "OptimType",
    "PoolingMode",
    "RecordCacheMetrics",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "WeightDecayMode",
]

# Pickles name the classes by this, so it has to be the name that stays.
for _name in __all__:
    globals()[_name].__module__ = __name__
