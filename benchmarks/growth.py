"""Compares a training step's tensor memory with eager's, and how it and the time grow."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
import transformers

from benchmarks import networks, steps
from benchmarks.census import take_census
from benchmarks.report import Ratio, format_table
from benchmarks.runners import REFERENCE, RUNNERS, Runner
from benchmarks.steps import Step

ROUNDS = 5
# A small vocabulary, so that the layers are most of the step.
SMALL = partial(steps.gpt2_training, words=1000, layers=1, batch=1)
MODELS = {
    "gpt2": steps.gpt2_training,
    "gpt2-dropout": partial(steps.gpt2_training, dropout=0.1),
    "resnet18": steps.resnet18_training,
    "mlp": partial(steps.network_training, networks.MLP),
    "rnn": steps.recurrent_training,
}
GROWN = {"ten layers": partial(SMALL, layers=10), "ten samples": partial(SMALL, batch=10)}


def warm_steps(make_step: Callable[[Runner], Step]) -> tuple[Step, Step]:
    """Eager's and Kiln's."""
    eager, kiln = (make_step(RUNNERS[runner]) for runner in (REFERENCE, "kiln"))
    for step in (eager, kiln, kiln):
        step().cpu()
    return eager, kiln


def peaks(eager: Step, kiln: Step) -> tuple[int, int]:
    """Above what lives between steps. Eager's leaves out what its kernels allocate inside."""
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    kiln().cpu()
    return take_census(eager).peak_bytes, torch.accelerator.max_memory_allocated() - before


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step().cpu()
    return time.perf_counter() - start


def memory_row(name: str) -> list[str]:
    eager, kiln = peaks(*warm_steps(MODELS[name]))
    return [name, f"{eager / 2**20:.1f} MiB", f"{kiln / 2**20:.1f} MiB", f"{kiln / eager:.2f}x"]


def growth_row(name: str, small: tuple[Step, Step]) -> list[str]:
    large = warm_steps(GROWN[name])
    times = [
        Ratio.of([seconds(after) / median(map(seconds, [before] * 3)) for _ in range(ROUNDS)])
        for before, after in zip(small, large, strict=True)
    ]
    memory = (after / before for before, after in zip(peaks(*small), peaks(*large), strict=True))
    return [name, *map(str, times), *(f"{factor:.2f}x" for factor in memory)]


def main(argv: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="./dev bench growth", description=__doc__).parse_args(argv)
    transformers.logging.set_verbosity_error()
    headers = ("workload", "eager's tensors", "Kiln's tensors", "ratio")
    print(format_table([*map(memory_row, MODELS)], headers), end="\n\n", flush=True)
    small = warm_steps(SMALL)
    headers = ("from one to", "eager's time", "Kiln's time", "eager's memory", "Kiln's memory")
    print(format_table([growth_row(name, small) for name in GROWN], headers))
