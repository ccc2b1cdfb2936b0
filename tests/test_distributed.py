"""Two ranks on this machine, started by torchrun. The programs are in tests/ranks/."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run_python, snippets

PROGRAMS = Path(__file__).parent / "ranks"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(*arguments, **environment):
    result = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *arguments),
        **LOOPBACK | environment,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "program", ["collectives", "data_parallel", "replayed", "sharded", "trainer"]
)
def test_two_ranks(program, tmp_path):
    assert torchrun("-m", f"tests.ranks.{program}", tmp_path).count("passed") == 2


def test_replicas_of_a_script_for_pytorch_xla(tmp_path):
    output = torchrun("-m", "torch_kiln", "run", "--xla", PROGRAMS / "xla.py", tmp_path)
    assert output.count("passed") == 2
    assert output.count("the master speaks") == 1


def test_the_manuals_script(tmp_path):
    (tmp_path / "train.py").write_text(*snippets("docs/several-machines.md"))
    first, second = re.findall(r"bias (-?[\d.e-]+)", torchrun(tmp_path / "train.py"))
    assert first == second


def test_pytorch_xlas_way_to_meet(tmp_path):
    (tmp_path / "meet.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('xla', init_method='xla://')\n"
        "dist.all_reduce(total := torch.ones(1, device='xla'))\n"
        "print(f'total {total.item()}')\n"
        "dist.destroy_process_group()"
    )
    command = ("-m", "torch_kiln", "run", "--xla", tmp_path / "meet.py")
    assert torchrun(*command).count("total 2.0") == 2
    assert run_python(*command, **LOOPBACK).stdout == "total 1.0\n"


def test_ranks_share_one_disk_cache(tmp_path):
    def compiled():
        output = torchrun("-m", "tests.ranks.compiles", KILN_CACHE_DIR=tmp_path)
        return [int(count) for count in output.split()]

    assert sum(compiled()) > 0
    assert compiled() == [0, 0]


def test_a_dead_rank_gives_the_other_an_error(tmp_path):
    """Without torchrun, which would end the survivor itself."""
    ranks = [
        subprocess.Popen(
            [sys.executable, PROGRAMS / "dying.py", str(rank), tmp_path / "store"],
            env=os.environ | LOOPBACK,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        assert ranks[0].communicate(timeout=300)[0] == "raised twice, and the device works\n"
        assert [rank.wait() for rank in ranks] == [0, -9]
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
