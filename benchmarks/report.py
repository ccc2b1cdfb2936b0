"""Turns samples into figures, and figures into text."""

import itertools
import json
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import torch
from tabulate import tabulate

from benchmarks.census import Census
from benchmarks.measure import Samples
from benchmarks.runners import REFERENCE, RUNNERS, Overheads
from benchmarks.workloads import ENGINE_RUNNERS, JAX_RUNNERS, KILN_RUNNERS, MODELS, WORKLOADS

HEADERS = ("workload", "runner", "cold start", "steady step", "speed-up", "of limit", "peak memory")
LEGEND = (
    "cold start: the first 3 steps with empty caches; median over fresh processes. An engine's"
    " includes loading the model, and exporting it unless an earlier run has",
    "steady step: median over all rounds",
    "speed-up: eager's time over the runner's in the same round; median (lowest to highest)",
    "of limit: the time that the step's arithmetic at the FMA peak, or its least traffic at the"
    " bandwidth, would take (whichever is longer), over the runner's",
    "peak memory: the process's peak resident size, without any compiler that it starts",
)
UNITS = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
# Kiln records again now and then. Up to this point, that does not reach the medians.
LEAST_REPLAYED_SHARE = 0.75
NOT_REPLAYED = "NOT REPLAYED"


@dataclass(frozen=True)
class Comparison:
    """Of a runner with the fastest of its peers."""

    runner: str
    peers: tuple[str, ...]
    # Peers that count where they ran. Not every workload has an optimizer.
    optional_peers: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.runner} over {' or '.join(self.peers)}"


WITH_FASTER_OPTIMIZER = ("eager-fused", "inductor-step", "inductor-step-cpp")
COMPARISONS = (
    Comparison("kiln", (REFERENCE, "inductor"), WITH_FASTER_OPTIMIZER),
    Comparison("kiln", ("inductor-max",)),
    Comparison("kiln-backend", ("inductor",)),
    Comparison("kiln-replay", (REFERENCE, "inductor"), (*WITH_FASTER_OPTIMIZER, "inductor-max")),
)
# The headline's: each peer in each of its settings.
PEERS = (
    *("eager-malloc", "inductor", "inductor-max", *WITH_FASTER_OPTIMIZER),
    *JAX_RUNNERS,
    *ENGINE_RUNNERS,
)


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    torch_version: str
    # Medians of samples that were taken between the rounds.
    flops: float
    bandwidth: float


@dataclass(frozen=True)
class Ratio:
    """Of times in the same round."""

    median: float
    lowest: float
    highest: float

    @staticmethod
    def of(ratios: Sequence[float]) -> "Ratio":
        return Ratio(median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.lowest:.2f} to {self.highest:.2f})"


@dataclass(frozen=True)
class Row:
    workload: str
    runner: str
    cold_seconds: float
    steady_seconds: float
    speedup: Ratio
    share_of_limit: float | None
    peak_bytes: int
    samples: Samples
    # Of the steady calls, for a runner that should replay them.
    replayed_share: float | None

    @property
    def failed_to_replay(self) -> bool:
        return self.replayed_share is not None and self.replayed_share < LEAST_REPLAYED_SHARE


@dataclass(frozen=True)
class Outcome:
    row: Row
    fastest_peer: str
    speedup: Ratio

    def __str__(self) -> str:
        return f"{NOT_REPLAYED} {self.speedup}" if self.row.failed_to_replay else str(self.speedup)


def read_rows(path: Path) -> list[Row]:
    """From the figures that a run wrote."""

    def row(fields: dict) -> Row:
        samples = Samples(**fields["samples"])
        samples.overheads = samples.overheads and Overheads(**samples.overheads)
        return Row(**fields | {"speedup": Ratio(**fields["speedup"]), "samples": samples})

    return [*map(row, json.loads(path.read_text())["rows"])]


def cpu_name() -> str:
    # Arm's /proc/cpuinfo has no model name.
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def this_machine(rows: Sequence[Row]) -> Machine:
    flops, bandwidth = zip(*(limit for row in rows for limit in row.samples.limits), strict=True)
    threads, version = torch.get_num_threads(), str(torch.__version__)
    return Machine(cpu_name(), threads, version, median(flops), median(bandwidth))


def speedup(own: Samples, peer: Samples) -> Ratio:
    rounds = zip(peer.steady_seconds, own.steady_seconds, strict=True)
    return Ratio.of([median(theirs) / median(ours) for theirs, ours in rounds])


def share_of_limit(own: Samples, census: Census) -> float:
    return median(
        max(census.flops / flops, census.least_bytes / bandwidth) / median(seconds)
        for seconds, (flops, bandwidth) in zip(own.steady_seconds, own.limits, strict=True)
    )


def replayed_share(workload: str, own: Samples) -> float:
    calls = sum(map(len, own.steady_seconds)) * WORKLOADS[workload].calls_per_step
    return own.overheads.replayed_calls / calls if own.overheads else 0.0


def summarize(workload: str, samples: dict[str, Samples], census: Census | None) -> list[Row]:
    return [
        Row(
            workload,
            runner,
            cold_seconds=median(own.cold_seconds),
            steady_seconds=median(itertools.chain.from_iterable(own.steady_seconds)),
            speedup=speedup(own, samples[REFERENCE]),
            share_of_limit=share_of_limit(own, census) if census else None,
            peak_bytes=own.peak_bytes,
            samples=own,
            replayed_share=replayed_share(workload, own) if RUNNERS[runner].replays else None,
        )
        for runner, own in samples.items()
    ]


def compare(rows: Sequence[Row], comparison: Comparison) -> dict[str, Outcome]:
    """For each workload that the runner and all its able peers ran."""
    samples = {(row.workload, row.runner): row.samples for row in rows}

    def over_fastest(row: Row) -> Outcome:
        outcomes = (
            Outcome(row, peer, speedup(row.samples, samples[row.workload, peer]))
            for peer in comparison.peers + comparison.optional_peers
            if (row.workload, peer) in samples
        )
        return min(outcomes, key=lambda outcome: outcome.speedup.median)

    return {
        row.workload: over_fastest(row)
        for row in rows
        if row.runner == comparison.runner
        and all(
            (row.workload, peer) in samples or peer in WORKLOADS[row.workload].unable_peers
            for peer in comparison.peers
        )
    }


def headline(rows: Sequence[Row]) -> dict[str, dict[str, Outcome]]:
    """For the device and for replay: each model's speed-up over the fastest peer that ran."""
    models = [row for row in rows if row.workload in MODELS]
    return {each: compare(models, Comparison(each, (REFERENCE,), PEERS)) for each in KILN_RUNNERS}


def mean_speedup(outcomes: Iterable[Outcome]) -> float:
    return geometric_mean(outcome.speedup.median for outcome in outcomes)


def format_duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in UNITS if seconds >= size), UNITS[-1])
    return f"{seconds / size:.2f} {unit}"


def format_table(cells: Sequence[Sequence[str]], headers: Sequence[str], names: int = 1) -> str:
    """The first `names` columns are text, and the rest figures."""
    alignment = ("left",) * names + ("right",) * (len(headers) - names)
    return tabulate(cells, headers, tablefmt="pipe", colalign=alignment, disable_numparse=True)


def format_row(row: Row) -> tuple[str, ...]:
    return (
        row.workload,
        f"{row.runner}, {NOT_REPLAYED}" if row.failed_to_replay else row.runner,
        format_duration(row.cold_seconds),
        format_duration(row.steady_seconds),
        "" if row.runner == REFERENCE else str(row.speedup),
        "" if row.share_of_limit is None else f"{row.share_of_limit:.0%}",
        f"{row.peak_bytes / 2**20:.0f} MiB",
    )


def format_rows(rows: Sequence[Row]) -> str:
    return format_table([*map(format_row, rows)], HEADERS, names=2)


def format_comparisons(rows: Sequence[Row]) -> list[str]:
    columns = {str(each): outcomes for each in COMPARISONS if (outcomes := compare(rows, each))}
    names = dict.fromkeys(itertools.chain.from_iterable(columns.values()))
    cells = [[name, *(str(each.get(name, "")) for each in columns.values())] for name in names]
    means = (mean_speedup(each.values()) for each in columns.values())
    cells.append(["geometric mean", *(f"{mean:.2f}x" for mean in means)])
    return [format_table(cells, ["workload", *columns])] if columns else []


def format_headline(rows: Sequence[Row]) -> list[str]:
    plain, replayed = headline(rows).values()
    if not plain:
        return []
    # The last column has every model, so its mean compares with the first's.
    columns = plain, replayed, plain | replayed
    cells = [
        [name, outcome.fastest_peer, *(str(column.get(name, "")) for column in columns)]
        for name, outcome in plain.items()
    ]
    means = (f"{mean_speedup(column.values()):.2f}x" if column else "" for column in columns)
    cells.append([f"geometric mean of {len(plain)} of {len(MODELS)}", "", *means])
    headers = ("headline", "best peer", *KILN_RUNNERS, "replayed where it can be")
    return [format_table(cells, headers, names=2)]


def format_overheads(row: Row) -> list[str]:
    """Recording is all that is outside the cuts, the model's Python included."""
    overheads = row.samples.overheads
    if overheads is None or not WORKLOADS[row.workload].reports_overheads:
        return []
    steps = [*itertools.chain.from_iterable(row.samples.steady_seconds)]
    planning = overheads.plan_seconds / len(steps)
    recording = (sum(steps) - overheads.cut_seconds) / len(steps)
    return [
        f"{row.workload}, for each step: {format_duration(planning)} of planning and"
        f" {format_duration(recording)} of recording, with"
        f" {overheads.cuts / len(steps):,.1f} cuts;"
        f" {overheads.plans} plans and {overheads.shape_probes} shape probes in all"
    ]


def format_replays(rows: Sequence[Row]) -> list[str]:
    replaying = (row for row in rows if row.replayed_share is not None)
    shares = ", ".join(f"{row.workload} {row.replayed_share:.1%}" for row in replaying)
    return [f"steady calls that were replayed: {shares}"] if shares else []


def format_report(machine: Machine, rows: Sequence[Row]) -> str:
    workloads = dict.fromkeys(row.workload for row in rows)
    notes = [f"{name}: {WORKLOADS[name].description}" for name in workloads]
    notes += [*itertools.chain.from_iterable(map(format_overheads, rows)), *format_replays(rows)]
    notes += LEGEND
    heading = (
        f"{machine.cpu}, {machine.threads} threads, PyTorch {machine.torch_version}:"
        f" an FMA peak of {machine.flops / 1e9:.0f} GFLOP/s, and memory is read at"
        f" {machine.bandwidth / 1e9:.0f} GB/s"
    )
    bullets = "\n".join(f"- {note}" for note in notes)
    tables = format_rows(rows), *format_comparisons(rows), *format_headline(rows)
    return "\n\n".join([heading, *tables, bullets])
