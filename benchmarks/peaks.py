"""Measures the memory that a step's tensors take in eager and on the device."""

from collections.abc import Callable

import torch

from benchmarks.census import Storages
from benchmarks.runners import REFERENCE, RUNNERS, Runner
from benchmarks.steps import Step


def warm_steps(make_step: Callable[[Runner], Step]) -> tuple[Step, Step]:
    """Eager's and Kiln's, before the same batch."""

    def warm(runner: str) -> Step:
        torch.manual_seed(0)
        step = make_step(RUNNERS[runner])
        for _ in range(2):
            step().cpu()
        return step

    return warm(REFERENCE), warm("kiln")


def peaks(eager: Step, kiln: Step) -> tuple[int, int]:
    """Above what lives between steps. Eager's leaves out what its kernels allocate inside."""
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    kiln().cpu()
    with Storages() as seen:
        eager()
    return seen.peak, torch.accelerator.max_memory_allocated() - before
