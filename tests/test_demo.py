import math
import os
import re
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import torch

from tests.support import run_python
from torch_kiln import _cli, _demo
from torch_kiln._demo.corpus import Corpus
from torch_kiln._demo.model import GPT

STEPS = 8


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    # A fresh process and cache folder, so that no other test has compiled the kernels already.
    folder = tmp_path_factory.mktemp("demo")
    result = subprocess.run(
        [Path(sysconfig.get_path("scripts"), "kiln"), "demo", "--steps", str(STEPS)],
        cwd=folder,
        env={**os.environ, "KILN_CACHE_DIR": str(folder)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result


def row(output, label):
    """The eager and the Kiln cell of a row of the table."""
    (line,) = re.findall(rf"^{label}  +(.*)$", output.stdout, re.MULTILINE)
    return [None if cell == "-" else float(cell) for cell in line.replace("ms", "").split()]


def test_trains_on_the_device_with_generated_kernels(output):
    assert " on kiln" in output.stdout.splitlines()[0]
    assert row(output, "kernels compiled")[1] > 0
    assert f"{STEPS}/{STEPS}" in output.stderr


def test_loss_falls_from_chance_and_matches_eager(output):
    first, last = row(output, "loss at step 1"), row(output, f"loss at step {STEPS}")
    assert first[0] == pytest.approx(math.log(len(Corpus().alphabet)), abs=0.4)
    assert last[0] < first[0] - 0.8
    assert first[1] == pytest.approx(first[0], abs=2e-4)
    assert last[1] == pytest.approx(last[0], abs=2e-3)


def test_table_has_the_timings(output):
    assert [cell is None for cell in row(output, "compile time")] == [True, False]
    for label in ("first step", "steady step"):
        assert [cell is None for cell in row(output, label)] == [False, False]


def test_sample_continues_the_prompt(output):
    sample = output.stdout.split("\n\n", 1)[1].rsplit("\n\n", 1)[0]
    assert sample.startswith(_demo.PROMPT)
    assert len(sample) == len(_demo.PROMPT) + _demo.SAMPLE_LENGTH
    assert len(set(sample)) > 10


def test_model_cannot_see_the_token_it_predicts():
    torch.manual_seed(0)
    model = GPT(vocabulary=5, context=4, width=8, heads=2, layers=2)
    one, other = model(torch.tensor([[0, 1, 2, 3], [0, 1, 2, 4]]))
    torch.testing.assert_close(one[:-1], other[:-1])
    assert not torch.allclose(one[-1], other[-1])


def test_version_says_what_a_bug_report_needs(capsys, monkeypatch):
    monkeypatch.setenv("KILN_MAX_ISA", "100%")
    with pytest.raises(SystemExit, match=r"^0$"):
        _cli.main(["--version"])
    own, libraries, machine, *settings = capsys.readouterr().out.splitlines()
    assert own == f"kiln {metadata.version('torch_kiln')}"
    assert libraries.startswith(f"PyTorch {torch.__version__}, LLVM 19.")
    assert re.fullmatch(r"Linux.*, (avx512|avx2|baseline), \d+ threads", machine)
    assert "KILN_MAX_ISA=100%" in settings


@pytest.mark.parametrize(
    ("source", "warns"),
    [
        ("torch.ones(2).exp()", True),
        ("raise SystemExit", True),
        ("x = torch.ones(2, device='kiln').exp()", False),
        ("raise SystemExit(2)", False),
    ],
)
def test_run_warns_if_nothing_ran_on_the_device(tmp_path, source, warns):
    (tmp_path / "script.py").write_text(f"import torch\n{source}")
    result = run_python("-m", "torch_kiln", "run", tmp_path / "script.py")
    assert ("nothing ran on the device" in result.stderr) == warns


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: COMMAND"),
        (["demo", "--steps", "1"], "at least 2, got '1'"),
        (["demo", "--steps", "-3"], "at least 2, got '-3'"),
        (["demo", "--steps", "many"], "at least 2, got 'many'"),
    ],
)
def test_bad_arguments_are_explained(argv, message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        _cli.main(argv)
    assert message in capsys.readouterr().err
