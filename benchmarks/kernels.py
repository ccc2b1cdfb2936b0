"""Compares single kernels with what the hardware can do, sample by sample."""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional as F

import torch_kiln
from benchmarks.agreement import check_agreement
from benchmarks.limits import STREAM_BYTES, Limits, host_instruction_sets
from benchmarks.report import cpu_name, format_table
from benchmarks.targets import verdict
from benchmarks.worker import new_process

SAMPLES = 15
FLOATS = STREAM_BYTES // 4
HEADERS = (
    "instructions",
    "kernel",
    "limit",
    "Kiln's share",
    "eager's share",
    "at least",
    "verdict",
)


@dataclass(frozen=True)
class Case:
    function: Callable[..., Tensor]
    sizes: Sequence[Sequence[int]]
    limit: Callable[[Limits], float]
    # Without it, the work is the bytes of the inputs and the result.
    flops: int | None = None
    least_share: float | None = None


def streaming(function: Callable[..., Tensor], width: int, least_share: float = 0.8) -> Case:
    return Case(
        function, [(FLOATS // width, width)], Limits.copy_bandwidth, least_share=least_share
    )


MATMULS = {
    "512x768 @ 768x3072": Case(
        torch.mm, [(512, 768), (768, 3072)], Limits.flops, 2 * 512 * 768 * 3072
    ),
    "the same, as a linear layer": Case(
        F.linear, [(512, 768), (3072, 768), (3072,)], Limits.flops, 2 * 512 * 768 * 3072
    ),
}
STREAMS = {
    "one row through a linear layer": Case(
        F.linear, [(1, 1024), (FLOATS // 1024, 1024)], Limits.read_bandwidth
    ),
    "relu(2x + 1)": streaming(lambda x: (2 * x + 1).relu(), 1024),
    "gelu": streaming(F.gelu, 1024),
    "softmax, width 1024": streaming(lambda x: x.softmax(1), 1024),
    "layer norm, width 1024": streaming(lambda x: F.layer_norm(x, x.shape[1:]), 1024),
    "layer norm, width 50": streaming(lambda x: F.layer_norm(x, x.shape[1:]), 50),
    "layer norm, width 8": streaming(lambda x: F.layer_norm(x, x.shape[1:]), 8, least_share=0.5),
    "transpose": streaming(lambda x: x.T.contiguous(), 4000),
    "sums of columns, width 64": Case(
        lambda x: x.sum(0), [(FLOATS // 64, 64)], Limits.read_bandwidth
    ),
}


def measure(name: str, limits: Limits) -> tuple[str, ...]:
    case = (MATMULS | STREAMS)[name]
    inputs = [torch.rand(sizes) for sizes in case.sizes]
    moved = [each.to(torch_kiln.device()) for each in inputs]

    def seconds(tensors: Sequence[Tensor]) -> float:
        start = time.perf_counter()
        result = case.function(*tensors)
        torch_kiln.sync()
        del result
        return time.perf_counter() - start

    expected = case.function(*inputs)
    check_agreement("kiln", case.function(*moved).cpu().numpy(), expected.numpy(), 1e-4)
    work = case.flops or sum(each.nbytes for each in (*inputs, expected))
    own = [(case.limit(limits), work / seconds(moved)) for _ in range(SAMPLES)]
    eager = [(case.limit(limits), work / seconds(inputs)) for _ in range(3)]
    limit = f"{median(limit for limit, _ in own) / 1e9:.0f} {'GFLOP' if case.flops else 'GB'}/s"
    share, eagers = (median(rate / limit for limit, rate in each) for each in (own, eager))
    least = case.least_share
    target = (f"{least:.0%}", verdict(share, least)) if least else ("", "")
    return name, limit, f"{share:.0%}", f"{eagers:.0%}", *target


def measure_all(instruction_set: str, names: Sequence[str]) -> list[tuple[str, ...]]:
    """In a process that has not used the device yet."""
    os.environ["KILN_MAX_ISA"] = instruction_set
    limits = Limits(instruction_set)
    return [(instruction_set, *measure(name, limits)) for name in names]


def main(argv: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="./dev bench kernels", description=__doc__).parse_args(argv)
    widest, *narrower = host_instruction_sets()
    rows = []
    with new_process() as process:
        rows += process.submit(measure_all, widest, [*MATMULS, *STREAMS]).result()
    for instruction_set in narrower:
        with new_process() as process:
            # Eager is not held to the narrower set.
            own = process.submit(measure_all, instruction_set, [*MATMULS]).result()
            rows += [(*row[:-3], "", "", "") for row in own]
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n")
    print(format_table(rows, HEADERS, names=2))
