"""Prints how many kernels this rank compiled."""

import os

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_kiln
from tests.ranks import common
from tests.support import count

model = common.make_model().to(torch_kiln.device())
dist.init_process_group()
common.train(DistributedDataParallel(model), common.make_optimizer(model), dist.get_rank())
dist.destroy_process_group()
os.write(1, f"{count('KernelCompile')}\n".encode())
