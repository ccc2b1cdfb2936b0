"""Many embedding tables behind one lookup, with fused optimizers and a cache in front of files."""

from torch_kiln.embeddings._module import TableBatchedEmbeddingBags
from torch_kiln.embeddings._sharding.module import ShardedEmbeddingBags

__all__ = ["ShardedEmbeddingBags", "TableBatchedEmbeddingBags"]

# Pickles name the class by this, so it has to be the name that stays.
TableBatchedEmbeddingBags.__module__ = __name__
