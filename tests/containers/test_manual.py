"""The manual's snippet and the benchmark."""

import re

import pytest
import torch

from benchmarks import containers as benchmark
from tests.support import snippets
from torch_kiln.containers import TensorDict

PAGE = "docs/containers.md"


def test_the_snippet_runs():
    (snippet,) = snippets(PAGE)
    scope = {"__name__": __name__}
    exec(snippet, scope)
    assert scope["state"].task == "walk"


def test_the_quoted_error():
    with pytest.raises(ValueError, match="image") as caught:
        TensorDict({"seen": {"image": torch.rand(8, 3, 4)}}, (8, 5))
    assert [f"ValueError: {caught.value}\n"] == snippets(PAGE, "text")


def test_the_benchmark_reports_every_case(capsys):
    benchmark.main(["--rounds", "1"])
    assert len(re.findall(r" us( +\d+\.\d\d){3} ", capsys.readouterr().out)) == 8


def test_the_benchmark_refuses_a_wrong_result():
    runners = {"dict": lambda: {"a": torch.ones(1)}, "kiln": lambda: {"a": torch.zeros(1)}}
    with pytest.raises(AssertionError, match="not equal"):
        benchmark.measure(runners, rounds=1, calls=1)
