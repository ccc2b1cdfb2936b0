"""The wheel, in an environment that has Kiln's dependencies and neither the checkout nor a tool."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT
from torch_kiln._build_info import TORCH_SERIES


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    output_of(ROOT / "dev", "wheel", home)
    (wheel,) = home.glob("*.whl")
    venv.create(home, symlinks=True)
    output_of(sys.executable, "-m", "pip", "--python", home, "install", "--no-deps", wheel)
    # A folder that is named so is searched, but its own link to the checkout is not followed.
    (packages_in(home) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return home


def packages_in(home):
    return Path(sysconfig.get_path("purelib", vars={"base": home}))


def test_the_demo_runs_without_a_compiler(home):
    alone = {"cwd": home, "env": {"HOME": str(home), "PATH": str(home / "bin")}}
    found = output_of("python", "-c", "import torch_kiln; print(torch_kiln.__file__)", **alone)
    assert Path(found).is_relative_to(home)
    assert " on kiln" in output_of("kiln", "demo", "--steps", "2", **alone)
    assert list((home / ".cache/torch_kiln").glob("kernels-*/*"))


def test_the_extension_needs_no_llvm(home):
    (extension,) = packages_in(home).glob("torch_kiln/_C*.so")
    needs = output_of("readelf", "--dynamic", extension)
    assert "libtorch_cpu" in needs
    assert "LLVM" not in needs
    assert str(ROOT) not in needs


def test_it_is_a_small_manylinux_wheel_for_this_pytorch(home):
    (wheel,) = home.glob("*.whl")
    assert "-manylinux_" in wheel.name
    assert wheel.stat().st_size < 45e6
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (metadata,) = (archive.read(name).decode() for name in names if name.endswith("METADATA"))
    assert f"Requires-Dist: torch=={TORCH_SERIES}.*" in metadata.splitlines()
    assert not [name for name in names if "libtorch" in name or "libc10" in name]
    assert any(name.endswith("licenses/llvm-19-dev") for name in names)


def test_its_llvm_cannot_clash_with_another(home):
    (extension,) = packages_in(home).glob("torch_kiln/_C*.so")
    exported = output_of("nm", "--dynamic", "--defined-only", "--demangle", extension)
    assert "PyInit__C" in exported
    assert "llvm::" not in exported
    assert " LLVM" not in exported


def build_requirements(python, **variables):
    script = "import build_backend; print(*build_backend.get_requires_for_build_wheel())"
    return output_of(python, "-c", script, cwd=ROOT, env=os.environ | variables).split()


def test_the_build_asks_for_pytorch_only_if_there_is_none(tmp_path):
    # As under pip, the build's own packages come through PYTHONPATH.
    search = f"{ROOT / 'scripts'}:{sysconfig.get_path('purelib')}"
    venv.create(tmp_path, symlinks=True)
    assert build_requirements(tmp_path / "bin/python", PYTHONPATH=search)[-1].startswith("torch>=")
    assert "torch" not in "".join(build_requirements(sys.executable, PYTHONPATH=search))


@pytest.mark.parametrize("version", ["2.9.1", "3.0.0"])
def test_a_build_against_an_unsupported_pytorch_names_both_versions(tmp_path, version):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"__version__ = '{version}'\n")
    message = cmake_error("torch.cmake", f"-DPython_EXECUTABLE={sys.executable}", cwd=tmp_path)
    assert "Kiln needs torch>=2.11," in message
    assert f"but PyTorch {version[:3]} is installed" in message


def test_it_has_type_information(home):
    assert {"py.typed", "_C.pyi"} <= {each.name for each in packages_in(home).glob("torch_kiln/*")}


def cmake_error(script, definition, **options):
    command = ["cmake", definition, "-P", ROOT / "cmake" / script]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode != 0
    return " ".join(result.stderr.split())


def test_a_build_without_llvm_names_the_package():
    message = cmake_error("llvm.cmake", "-DLLVM_CONFIG=/bin/false")
    assert "install the package llvm-19-dev" in message
