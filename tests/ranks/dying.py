"""Rank 1 is killed between two collectives."""

import signal
import sys

import pytest
import torch
import torch.distributed as dist

import torch_kiln

rank, x = int(sys.argv[1]), torch.ones(4, device=torch_kiln.device())
dist.init_process_group(store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
dist.all_reduce(x)
dist.barrier()
if rank == 1:
    signal.raise_signal(signal.SIGKILL)
with pytest.raises(RuntimeError, match=r"Connection|peer"):
    dist.all_reduce(x * 2)
with pytest.raises(RuntimeError, match=r"Connection|peer|closed"):
    dist.all_reduce(x * 2, async_op=True).get_future().wait()
assert (x + 1).tolist() == [3] * 4
print("raised twice, and the device works")
# Gloo's thread drops the last tensor, and PyTorch aborts if Python is shutting down by then. This
# waits for that thread.
dist.destroy_process_group()
