"""The CUDA target without a GPU. Each kernel that these processes generate is also assembled."""

import ctypes.util
import re

import pytest
import torch

import torch_kiln
from benchmarks.workloads import MODELS, SMALL_STEPS
from tests.cuda.assembler import assemble, assemble_all
from tests.support import ROOT, run_python, run_script

needs_emulator = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13."),
    reason="the emulated GPU stands in for CUDA 13's runtime, which this PyTorch does not use",
)
EMULATED = {
    "PYTHONPATH": ROOT / "tests" / "cuda" / "startup",
    "KILN_TARGET": "cuda",
    "OMP_NUM_THREADS": 1,
}


@pytest.fixture
def emulate(tmp_path):
    """Returns the output, and what the assembler says of the kernels."""

    def run(*arguments, **environment):
        result = run_python(*arguments, **EMULATED, STAND_IN_PTX_FOLDER=tmp_path, **environment)
        assert result.returncode == 0, result.stdout + result.stderr
        usages = assemble_all(tmp_path)
        assert usages
        return result.stdout, usages

    return run


@needs_emulator
@pytest.mark.parametrize(
    "files", [["kernels", "runtime", "conformance"], ["backend"]], ids="-".join
)
def test_on_the_emulated_gpu(files, emulate):
    paths = (f"tests/cuda/test_{name}.py" for name in files)
    emulate("-m", "pytest", "--quiet", "--show-capture=no", "-p", "no:cacheprovider", *paths)


@needs_emulator
def test_random_programs(emulate):
    output, _ = emulate("-m", "tests.fuzz", "--programs", "150", "--seed", "1", "--no-guards")
    assert output.startswith("150 programs agree")
    for counted in ("reading moved elements", "scatters", "as graphs"):
        assert re.search(rf"[1-9][\d,]* {counted}", output)


@needs_emulator
def test_the_benchmarks_models_spill_no_registers(emulate):
    models = ("tests.cuda.benchmark_models", *MODELS, *SMALL_STEPS)
    _, usages = emulate("-m", *models, STAND_IN_DRY_RUN=1)
    assert len(usages) > 100
    assert [each for each in usages if each.local_bytes > 0] == []


@needs_emulator
def test_the_assembler_reports_spills(emulate, tmp_path):
    emulate("-c", "import torch, torch_kiln as k; torch.ones(9, 9).to(k.device()).var(0).cpu()")
    (file,) = tmp_path.glob("*.ptx")
    file.write_text(file.read_text().replace(".minnctapersm 1", ".minnctapersm 8"))
    assert assemble(file, "sm_80").local_bytes > 0


@needs_emulator
def test_gpu_check():
    options = "--workloads policy --runners kiln-replay --rounds 1 --rows 8"
    result = run_python("-m", "benchmarks.gpu", *options.split(), **EMULATED)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^(\d+) of \1 checks of values pass", result.stdout, re.MULTILINE)
    assert re.search(r"^policy +kiln-replay .* [1-9]\d*$", result.stdout, re.MULTILINE)


ASKS_FOR_CUDA = """
    try:
        torch_kiln.device(target="cuda")
    except RuntimeError as error:
        print(error)
    print((torch.ones(1).to(torch_kiln.device(target="cpu")) + 1).numpy())
"""


def test_without_a_driver_or_a_gpu_the_cpu_still_works():
    output = run_script(ASKS_FOR_CUDA, CUDA_VISIBLE_DEVICES="").stdout
    assert "needs an NVIDIA GPU and its driver" in output
    assert ctypes.util.find_library("cuda") or "libcuda.so.1" in output
    assert output.endswith("[2.]\n")


@needs_emulator
def test_with_a_driver_but_no_gpu():
    output = run_script(ASKS_FOR_CUDA, **EMULATED, CUDA_VISIBLE_DEVICES="").stdout
    assert "no CUDA-capable device" in output
    assert output.endswith("[2.]\n")


def test_the_target_is_chosen_once():
    assert torch_kiln.device(target="cpu") == torch_kiln.device()
    with pytest.raises(RuntimeError, match="is on cpu already"):
        torch_kiln.device(target="cuda")
    with pytest.raises(ValueError, match="no target 'tpu': the targets are cpu and cuda"):
        torch_kiln.device(target="tpu")
