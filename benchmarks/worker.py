"""A fresh process that holds one workload under one runner, and takes steps when told to."""

import multiprocessing
import os
import re
import sys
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
from benchmarks.peaks import peaks, warm_steps
from benchmarks.runners import REFERENCE, RUNNERS, Overheads
from benchmarks.steps import Step
from benchmarks.workloads import COLD_STEPS, WORKLOADS

# Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
INDUCTOR_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
# Longer than a tick of the kernel, at which it counts other threads' time.
IDLE_SECONDS = 0.012


@dataclass(frozen=True)
class Turn:
    """Some consecutive steps."""

    seconds: list[float]
    last_result: np.ndarray
    peak_bytes: int
    overheads: Overheads | None
    # Of all the steps' texts, for a workload that compares them.
    embeddings: np.ndarray | None = None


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


def tensor_peaks_of(workload: str) -> tuple[int, int]:
    """Eager's and Kiln's."""
    with new_process() as process:
        return process.submit(_measure_peaks, workload).result()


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


def silence_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def wait_until_idle(patience: float = 2.0) -> None:
    """Thread pools spin for a while after their work, and would slow the next runner's turn."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - before < IDLE_SECONDS / 10:
            return
    print("warning: a runner's threads keep spinning, which slows the others", file=sys.stderr)


def status_bytes(field: str) -> int:
    """Not getrusage, whose peak starts at that of the parent process."""
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _set_up(workload: str, runner: str, folders: dict[str, Path]) -> None:
    for variable, folder in folders.items():
        (folder / variable).mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(folder.resolve() / variable)
    tempfile.tempdir = None  # Forgets the old TMPDIR.
    silence_libraries()
    RUNNERS[runner].set_up()

    global _step
    torch.manual_seed(0)
    _step = WORKLOADS[workload].make_step(RUNNERS[runner])


def _take_census() -> Census:
    _step()  # The first step also makes the optimizer's state, or reads a prompt.
    return take_census(_step)


def _measure_peaks(workload: str) -> tuple[int, int]:
    silence_libraries()
    return peaks(*warm_steps(WORKLOADS[workload].make_step))


def _take_turn(workload: str, runner: str, steps: int) -> Turn:
    reads_inside_timer = WORKLOADS[workload].reads_inside_timer
    finish = RUNNERS[runner].finish
    seconds, embeddings = [], []
    for _ in range(steps):
        start = time.perf_counter()
        result = _step()
        issued = time.perf_counter()
        result = finish(result)
        read = time.perf_counter()
        seconds.append((read if reads_inside_timer else issued) - start)
        if WORKLOADS[workload].compares_embeddings:
            embeddings.append(_array(result).mean(axis=1))
    turn = Turn(
        seconds,
        _array(result),
        status_bytes("VmHWM"),
        RUNNERS[runner].overheads(),
        np.concatenate(embeddings) if embeddings else None,
    )
    wait_until_idle()
    return turn


def _array(result: object) -> np.ndarray:
    is_bfloat16 = isinstance(result, torch.Tensor) and result.dtype == torch.bfloat16
    return np.asarray(result.float() if is_bfloat16 else result)
