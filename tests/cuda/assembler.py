"""Assembles a folder of PTX with NVIDIA's ptxas, as the driver would."""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

PTXAS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin", "ptxas")
ARCHITECTURES = ("sm_80", "sm_90")


@dataclass(frozen=True)
class Usage:
    registers: int
    local_bytes: int  # spills, and anything else on the stack


def assemble(file, architecture):
    command = [PTXAS, "--verbose", "--warning-as-error", f"-arch={architecture}", "-o", os.devnull]
    result = subprocess.run([*command, file], capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{file}: {result.stderr}"
    (registers,) = re.findall(r"Used (\d+) registers", result.stderr)
    return Usage(
        int(registers), sum(map(int, re.findall(r"(\d+) bytes (?:stack|spill)", result.stderr)))
    )


def assemble_all(folder):
    return [assemble(file, each) for file in Path(folder).glob("*.ptx") for each in ARCHITECTURES]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the STAND_IN_PTX_FOLDER of a run on the emulated GPU")
    if not (usages := assemble_all(parser.parse_args().folder)):
        sys.exit("the folder has no PTX")
    print(
        f"{len(usages) // len(ARCHITECTURES):,} kernels assemble for {' and '.join(ARCHITECTURES)}:"
        f" at most {max(each.registers for each in usages)} registers,"
        f" and {sum(each.local_bytes > 0 for each in usages)} times with spills"
    )
