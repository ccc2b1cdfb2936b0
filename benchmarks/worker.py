"""A fresh process that holds one workload under one runner, and takes steps when told to."""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.runners import RUNNERS, Overheads
from benchmarks.workloads import WORKLOADS, Step

# Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
CACHE_VARIABLES = ("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


@dataclass(frozen=True)
class Turn:
    """Some consecutive steps."""

    seconds: list[float]
    last_result: np.ndarray
    peak_bytes: int
    overheads: Overheads | None


@contextmanager
def fresh_worker(workload: str, runner: str) -> Iterator[Callable[[int], Turn]]:
    """Yields a function that takes a number of steps in a new process with a new cache folder."""
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as cache:
        if RUNNERS[runner].has_warm_disk:
            with _process(workload, runner, Path(cache)) as take_turn:
                take_turn(WORKLOADS[workload].cold_steps)
        with _process(workload, runner, Path(cache)) as take_turn:
            yield take_turn


@contextmanager
def _process(workload: str, runner: str, cache: Path) -> Iterator[Callable[[int], Turn]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_set_up, workload, runner, cache).result()
        yield lambda steps: process.submit(_take_turn, workload, runner, steps).result()


# All below runs in the worker.
_step: Step


def _set_up(workload: str, runner: str, cache: Path) -> None:
    for variable in CACHE_VARIABLES:
        (cache / variable).mkdir(exist_ok=True)
        os.environ[variable] = str(cache / variable)
    tempfile.tempdir = None  # Forgets the old TMPDIR.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    global _step
    torch.manual_seed(0)
    _step = WORKLOADS[workload].make_step(RUNNERS[runner])


def _take_turn(workload: str, runner: str, steps: int) -> Turn:
    reads_inside_timer = WORKLOADS[workload].reads_inside_timer
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        result = _step()
        issued = time.perf_counter()
        result = result.cpu()
        read = time.perf_counter()
        seconds.append((read if reads_inside_timer else issued) - start)
    return Turn(seconds, result.numpy(), _peak_resident_bytes(), RUNNERS[runner].overheads())


def _peak_resident_bytes() -> int:
    # Not getrusage, whose peak starts at that of the parent process.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
