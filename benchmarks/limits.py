"""Measures what the hardware can do at best, with the loops in limits.c."""

import ctypes
import mmap
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

# The lanes of a vector of floats, and the compiler's flags.
INSTRUCTION_SETS = {
    "avx512": (16, ["-march=x86-64-v4"]),
    "avx2": (8, ["-march=x86-64-v3"]),
    "baseline": (4, []),
}
# Several times a large last-level cache.
STREAM_BYTES = 256 * 2**20
ITERATIONS = 1_500_000


def host_instruction_sets() -> list[str]:
    """The widest first."""
    if platform.machine() != "x86_64":
        return ["baseline"]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return {"avx512": ["avx512", "avx2"], "avx2": ["avx2"]}.get(capability, ["baseline"])


def per_second(work: Callable[[], float]) -> float:
    """`work` returns how much it did."""
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def touched_memory() -> ctypes.Array[ctypes.c_char]:
    pages = mmap.mmap(-1, STREAM_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_HUGEPAGE)
    memory = (ctypes.c_char * STREAM_BYTES).from_buffer(pages)
    ctypes.memset(memory, 0, STREAM_BYTES)
    return memory


class Limits:
    """Each method takes one sample, so that callers can interleave them with their own."""

    def __init__(self, instruction_set: str) -> None:
        lanes, flags = INSTRUCTION_SETS[instruction_set]
        source = Path(__file__).with_suffix(".c")
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "limits.so")
            command = ["cc", "-O3", "-fopenmp", "-shared", "-fPIC", f"-DLANES={lanes}", *flags]
            subprocess.run([*command, source, "-o", library], check=True)
            self._loops = ctypes.CDLL(str(library))
        for name in ("multiply_and_add", "read_all", "scale_all"):
            getattr(self._loops, name).restype = ctypes.c_int64
        self._threads = torch.get_num_threads()
        self._sink = (ctypes.c_float * 2)(0.5)
        self._from, self._to = touched_memory(), touched_memory()
        self._bytes = ctypes.c_int64(STREAM_BYTES)

    def flops(self) -> float:
        iterations = ctypes.c_int64(ITERATIONS)
        return per_second(
            lambda: self._loops.multiply_and_add(iterations, self._threads, self._sink)
        )

    def read_bandwidth(self) -> float:
        arguments = (self._from, self._bytes, self._threads, self._sink)
        return per_second(lambda: self._loops.read_all(*arguments))

    def copy_bandwidth(self) -> float:
        """Of reading one array and writing another; both count."""
        arguments = (self._from, self._to, self._bytes, self._threads)
        return per_second(lambda: self._loops.scale_all(*arguments))


@cache
def widest_limits() -> Limits:
    return Limits(host_instruction_sets()[0])


def sample_limits() -> tuple[float, float]:
    """The FMA peak and the read bandwidth. The best of three, since threads first have to wake."""
    limits = widest_limits()
    return max(limits.flops() for _ in range(3)), max(limits.read_bandwidth() for _ in range(3))
