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
import transformers

from benchmarks.census import Census, take_census
from benchmarks.runners import REFERENCE, RUNNERS, Overheads
from benchmarks.steps import Step
from benchmarks.workloads import COLD_STEPS, WORKLOADS

# Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
INDUCTOR_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


@dataclass(frozen=True)
class Turn:
    """Some consecutive steps."""

    seconds: list[float]
    last_result: np.ndarray
    peak_bytes: int
    overheads: Overheads | None


@contextmanager
def fresh_worker(
    workload: str, runner: str, inductor_cache: Path | None = None
) -> Iterator[Callable[[int], Turn]]:
    """Yields a function that takes a number of steps in a new process with new cache folders."""
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as cache:
        folders = {"KILN_CACHE_DIR": Path(cache)}
        folders |= dict.fromkeys(INDUCTOR_VARIABLES, inductor_cache or Path(cache))
        if RUNNERS[runner].has_warm_disk:
            with _process(workload, runner, folders) as process:
                process.submit(_take_turn, workload, runner, COLD_STEPS).result()
        with _process(workload, runner, folders) as process:
            yield lambda steps: process.submit(_take_turn, workload, runner, steps).result()


def census_of(workload: str) -> Census:
    with _process(workload, REFERENCE, {}) as process:
        return process.submit(_take_census).result()


def new_process() -> ProcessPoolExecutor:
    """Forked from one that has only imported, which takes longer than most workloads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.modeling_utils"])
    return ProcessPoolExecutor(1, context)


@contextmanager
def _process(workload: str, runner: str, folders: dict[str, Path]) -> Iterator[ProcessPoolExecutor]:
    with new_process() as process:
        process.submit(_set_up, workload, runner, folders).result()
        yield process


# All below runs in the worker.
_step: Step


def _set_up(workload: str, runner: str, folders: dict[str, Path]) -> None:
    for variable, folder in folders.items():
        (folder / variable).mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(folder.resolve() / variable)
    tempfile.tempdir = None  # Forgets the old TMPDIR.
    transformers.logging.set_verbosity_error()
    RUNNERS[runner].set_up()

    global _step
    torch.manual_seed(0)
    _step = WORKLOADS[workload].make_step(RUNNERS[runner])


def _take_census() -> Census:
    _step()  # The first step also makes the optimizer's state, or reads a prompt.
    return take_census(_step)


def _take_turn(workload: str, runner: str, steps: int) -> Turn:
    reads_inside_timer = WORKLOADS[workload].reads_inside_timer
    finish = RUNNERS[runner].finish
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        result = _step()
        issued = time.perf_counter()
        result = finish(result)
        read = time.perf_counter()
        seconds.append((read if reads_inside_timer else issued) - start)
    return Turn(seconds, np.asarray(result), _peak_resident_bytes(), RUNNERS[runner].overheads())


def _peak_resident_bytes() -> int:
    # Not getrusage, whose peak starts at that of the parent process.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
