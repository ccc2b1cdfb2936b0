"""transformers' Trainer on two ranks ends as it does on two ranks of the CPU."""

import sys
from pathlib import Path

import torch.distributed as dist

import torch_kiln
from tests.frameworks.test_trainers import CLOSE, trained
from tests.support import assert_same, count

torch_kiln.device()
folder = Path(sys.argv[1])
actual = trained(folder / "kiln")
assert dist.get_world_size() == 2
assert count("c10d::allreduce_") > 0
assert_same(actual, trained(folder / "cpu", use_cpu=True), **CLOSE)
_, resumed = trained(folder / "rest", str(folder / "kiln/checkpoint-3"))
assert_same(resumed, {name: value.cpu() for name, value in actual[1].items()}, **CLOSE)
dist.destroy_process_group()
print("passed")
