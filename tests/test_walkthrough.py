"""The listings that open docs/architecture.md are what Kiln gives for the page's program."""

import re
import subprocess

import pytest

from tests.support import run_script, snippets
from torch_kiln._extension import core

PAGE = "docs/architecture.md"
# Code is generated for an instruction set and not for a CPU model, so any host with AVX2 agrees.
pytestmark = pytest.mark.skipif(core.host_isa() == "baseline", reason="the listings are for AVX2")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("walkthrough")


@pytest.fixture(scope="module")
def output(cache):
    """Runs the program, and then again with another size and another scalar."""
    (program,) = snippets(PAGE)
    return run_script(
        program + program.replace("100", "37").replace("0.5", "0.25"),
        KILN_DUMP="graph,plan,kernel,llvm",
        KILN_MAX_ISA="avx2",
        KILN_CACHE_DIR=cache,
    )


def test_the_graph_the_plan_and_the_kernel_are_shown_whole(output):
    stages = re.findall(r"^\S.*\n(?:  .*\n)*", output.stderr, re.MULTILINE)
    graph, plan, kernel = snippets(PAGE, "text")
    assert graph in stages
    assert plan in stages
    assert kernel in stages


def test_the_llvm_excerpt_is_in_the_dump(output):
    (excerpt,) = snippets(PAGE, "llvm")
    assert excerpt in output.stderr
    assert "@llvm.masked.store" in output.stderr


def test_another_size_and_scalar_need_only_a_plan(output):
    assert output.stdout.split() == ["1.5", "1.25"]
    counts = [output.stderr.count(each) for each in ("graph of", "plan of", "pointwise kernel")]
    assert counts == [1, 2, 1]


@pytest.mark.usefixtures("output")
def test_the_machine_code_has_the_inner_loop(cache, tmp_path):
    """Compares mnemonics, since registers and addresses may differ between releases of LLVM."""
    (entry,) = cache.glob("*/*.kernel")
    contents = entry.read_bytes()
    path = tmp_path / "kernel.o"
    path.write_bytes(contents[contents.index(b"\x7fELF") :])
    command = ["objdump", "-d", "-M", "intel", "--no-show-raw-insn", path]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    actual = re.findall(r"^ *[0-9a-f]+:\s+(\w+)", listing, re.MULTILINE)
    (excerpt,) = snippets(PAGE, "asm")
    expected = [line.split()[0] for line in excerpt.splitlines()]
    assert f" {' '.join(expected)} " in f" {' '.join(actual)} "
