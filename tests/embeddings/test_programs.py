"""The example, the manual's snippets and the benchmark."""

import itertools
import re

import pytest

from benchmarks import embeddings as benchmark
from examples import train_dlrm
from tests.support import count, snippets

SMALL = ["--tables", "3", "--rows", "200", "--dim", "8", "--batch", "16", "--rounds", "2"]


def test_dlrm_learns_alike_on_the_device_and_in_a_folder(capsys, tmp_path):
    def losses(*arguments):
        train_dlrm.main(["--steps", "150", *arguments])
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    on_cpu = losses("--device", "cpu")
    # Guessing scores 0.69, and the dense features alone about 0.66.
    assert on_cpu[-1] < 0.55
    assert losses("--storage", str(tmp_path)) == pytest.approx(on_cpu, abs=0.005)
    assert count("KernelLaunch") > 0


def test_the_manuals_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # on_ranks.py runs the other.
    exec("".join(each for each in snippets("docs/embeddings.md") if "Sharded" not in each), {})
    assert (tmp_path / "tables/rows.bin").exists()


def test_the_benchmark_reports_each_peer(capsys):
    benchmark.main([*SMALL, "--cache-rows", "50"])
    rows = set(re.findall(r"^(uniform|zipf) +(\w+) +\d", capsys.readouterr().out, re.MULTILINE))
    assert rows >= set(
        itertools.product(["uniform", "zipf"], ["kiln", "pytorch", "folder", "int4"])
    )


def test_the_benchmark_refuses_a_wrong_result(monkeypatch):
    monkeypatch.setattr(benchmark, "kiln", lambda bags: lambda batch: batch.gradient)
    with pytest.raises(AssertionError, match="not close"):
        benchmark.main(SMALL)
