"""A rank's rows as torch.distributed.checkpoint takes them."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from torch_kiln.embeddings._sharding.ranks import Ranks


def as_shard(local: Tensor, rows: int, ranks: Ranks) -> DTensor:
    whole = torch.empty(rows, *local.shape[1:], device="meta")
    mesh = DeviceMesh.from_group(ranks.group, "cpu")
    return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def own_rows(key: str, value: object, rows: int, held: range, ranks: Ranks) -> Tensor:
    """From a whole table, or from this rank's shard of it. Raises ValueError for all else."""
    if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{key} must be a tensor of {rows} rows, not {found}")
    if not isinstance(value, DTensor):
        return value[held.start : held.stop]
    mesh = value.device_mesh
    found_in = value.placements, mesh.shape, tuple(mesh.get_coordinate() or ())
    if found_in != ((Shard(0),), (ranks.size,), (ranks.rank,)):
        raise ValueError(
            f"{key} is not the shard of rank {ranks.rank} of {ranks.size}. To move rows between "
            "ranks, load them with torch.distributed.checkpoint"
        )
    return value.to_local()
