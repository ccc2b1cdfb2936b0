"""Turns samples into figures, and figures into text."""

import itertools
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from tabulate import tabulate

from benchmarks.measure import Samples
from benchmarks.runners import REFERENCE
from benchmarks.workloads import WORKLOADS

HEADERS = ("workload", "runner", "cold start", "steady step", "speed-up", "peak memory")
LEGEND = (
    "cold start: the first 3 steps, unless noted, with empty caches; median over fresh processes",
    "kiln-warm: the same, after another process has filled the disk cache",
    "steady step: median over all rounds",
    "speed-up: eager's time over the runner's in the same round; median (lowest to highest)",
    "peak memory: the process's peak resident size, without any compiler that it starts",
)
UNITS = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    torch_version: str


@dataclass(frozen=True)
class Row:
    workload: str
    runner: str
    cold_seconds: float
    steady_seconds: float
    speedup: float
    lowest_speedup: float
    highest_speedup: float
    peak_bytes: int
    samples: Samples


def this_machine() -> Machine:
    # Arm's /proc/cpuinfo has no model name.
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return Machine(cpu, torch.get_num_threads(), str(torch.__version__))


def summarize(workload: str, samples: dict[str, Samples]) -> list[Row]:
    rows = []
    for runner, own in samples.items():
        rounds = zip(samples[REFERENCE].steady_seconds, own.steady_seconds, strict=True)
        speedups = [median(reference) / median(measured) for reference, measured in rounds]
        rows.append(
            Row(
                workload,
                runner,
                cold_seconds=median(own.cold_seconds),
                steady_seconds=median(itertools.chain.from_iterable(own.steady_seconds)),
                speedup=median(speedups),
                lowest_speedup=min(speedups),
                highest_speedup=max(speedups),
                peak_bytes=own.peak_bytes,
                samples=own,
            )
        )
    return rows


def format_duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in UNITS if seconds >= size), UNITS[-1])
    return f"{seconds / size:.2f} {unit}"


def format_row(row: Row) -> tuple[str, ...]:
    speedup = f"{row.speedup:.2f}x ({row.lowest_speedup:.2f} to {row.highest_speedup:.2f})"
    return (
        row.workload,
        row.runner,
        format_duration(row.cold_seconds),
        format_duration(row.steady_seconds),
        "" if row.runner == REFERENCE else speedup,
        f"{row.peak_bytes / 2**20:.0f} MiB",
    )


def format_overheads(row: Row) -> list[str]:
    """Recording is all of the cold start that is outside the cuts, the model's Python included."""
    overheads = row.samples.overheads
    if overheads is None or not WORKLOADS[row.workload].reports_overheads:
        return []
    planning = overheads.plan_seconds
    recording = row.samples.cold_seconds[-1] - overheads.cut_seconds
    shapes = WORKLOADS[row.workload].cold_steps
    return [
        f"{row.workload}, for each shape: {format_duration(planning / shapes)} of planning and"
        f" {format_duration(recording / shapes)} of recording,"
        f" a ratio of {planning / recording:.2f};"
        f" {overheads.plans} plans and {overheads.shape_probes} shape probes in all"
    ]


def format_report(machine: Machine, rows: Sequence[Row]) -> str:
    table = tabulate(
        map(format_row, rows), HEADERS, tablefmt="pipe", colalign=("left",) * 2 + ("right",) * 4
    )
    workloads = dict.fromkeys(row.workload for row in rows)
    notes = [f"{name}: {WORKLOADS[name].description}" for name in workloads]
    notes += [*itertools.chain.from_iterable(map(format_overheads, rows)), *LEGEND]
    heading = f"{machine.cpu}, {machine.threads} threads, PyTorch {machine.torch_version}"
    return "\n\n".join([heading, table, "\n".join(f"- {note}" for note in notes)])
