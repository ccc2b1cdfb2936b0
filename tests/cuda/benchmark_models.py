"""Compiles the kernels of the benchmark's models. With STAND_IN_DRY_RUN, none of them runs."""

import sys

import torch_kiln
from benchmarks.runners import RUNNERS
from benchmarks.workloads import WORKLOADS

for name in sys.argv[1:]:
    step = WORKLOADS[name].make_step(RUNNERS["kiln"])
    # The first step also makes the optimizer's state, or reads a prompt.
    for _ in range(2):
        result = step()
        torch_kiln.sync()
