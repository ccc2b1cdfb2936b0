"""The wheel, in an environment that has Kiln's dependencies and neither the checkout nor a tool."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT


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


def test_it_has_type_information(home):
    assert {"py.typed", "_C.pyi"} <= {each.name for each in packages_in(home).glob("torch_kiln/*")}


def test_a_build_without_llvm_names_the_package():
    result = subprocess.run(
        ["cmake", "-DLLVM_CONFIG=/bin/false", "-P", ROOT / "cmake/llvm.cmake"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode != 0
    assert "install the package llvm-19-dev" in " ".join(result.stderr.split())
