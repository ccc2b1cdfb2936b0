"""Compares a training step's tensor memory with eager's, and how it and the time grow."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from statistics import median

import transformers

from benchmarks import networks, steps
from benchmarks.peaks import peaks, warm_steps
from benchmarks.report import Ratio, format_table
from benchmarks.steps import Step
from benchmarks.targets import verdict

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


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step().cpu()
    return time.perf_counter() - start


def memory_row(name: str) -> list[str]:
    eager, kiln = peaks(*warm_steps(MODELS[name]))
    sizes = (f"{each / 2**20:.1f} MiB" for each in (eager, kiln))
    return [name, *sizes, f"{kiln / eager:.2f}x", verdict(eager, kiln)]


def growth_row(name: str, small: tuple[Step, Step]) -> list[str]:
    large = warm_steps(GROWN[name])
    times = [
        Ratio.of([seconds(after) / median(map(seconds, [before] * 3)) for _ in range(ROUNDS)])
        for before, after in zip(small, large, strict=True)
    ]
    memory = [after / before for before, after in zip(peaks(*small), peaks(*large), strict=True)]
    return [name, *map(str, times), *(f"{factor:.2f}x" for factor in memory), verdict(*memory)]


def main(argv: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="./dev bench growth", description=__doc__).parse_args(argv)
    transformers.logging.set_verbosity_error()
    headers = ("workload", "eager's tensors", "Kiln's tensors", "ratio", "no more")
    print(format_table([*map(memory_row, MODELS)], headers), end="\n\n", flush=True)
    small = warm_steps(SMALL)
    headers = ("from one to", "eager's time", "Kiln's time", "eager's memory", "Kiln's memory")
    print(format_table([growth_row(name, small) for name in GROWN], (*headers, "no faster")))
