"""The speed-ups that Kiln aims for, and whether a run reached them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.report import NOT_REPLAYED, Comparison, Row, compare, format_table, mean_speedup
from benchmarks.runners import REFERENCE, RUNNERS
from benchmarks.workloads import (
    BREADTH,
    DEFAULT_WORKLOADS,
    IN_BFLOAT16,
    PRETRAINED_FLOAT32,
    PRETRAINED_INT8,
    READING_PROGRAMS,
    SMALL_STEPS,
    WORKLOADS,
)


@dataclass(frozen=True)
class Target:
    comparison: Comparison
    workloads: tuple[str, ...]
    least: float
    least_mean: float | None = None


OVER_JAX = Comparison("kiln-replay", ("jax",), ("jax-one-core",))
OVER_INDUCTOR = Comparison("kiln-replay", ("inductor-step",), ("inductor-step-cpp",))
OVER_ENGINES = Comparison("kiln-replay", ("onnxruntime", "openvino"), ("onnxruntime-fused",))
OVER_ONNX_RUNTIME = Comparison("kiln-replay", ("onnxruntime",), ("onnxruntime-fused",))
PLAIN_DEVICE = Comparison("kiln", (REFERENCE,), ("eager-fused",))
WHOLE_STEPS = tuple(
    name
    for name in DEFAULT_WORKLOADS
    if WORKLOADS[name].reads_inside_timer and name not in READING_PROGRAMS
)
OVER_PYTORCH = Comparison("kiln", (REFERENCE, "inductor"))
COLD_START_ALLOWANCE = 0.3
TARGETS = (
    Target(OVER_JAX, SMALL_STEPS, least=0.9, least_mean=1.2),
    Target(OVER_INDUCTOR, ("mlp", "rnn"), least=1.5),
    Target(Comparison("kiln-replay", (REFERENCE,)), ("replay-add",), least=0.5),
    Target(PLAIN_DEVICE, WHOLE_STEPS, least=1.2),
    Target(PLAIN_DEVICE, READING_PROGRAMS, least=1.0),
    Target(OVER_ENGINES, (*PRETRAINED_FLOAT32,), least=0.95, least_mean=1.15),
    Target(OVER_ONNX_RUNTIME, (*PRETRAINED_INT8,), least=1.0),
    Target(PLAIN_DEVICE, (*IN_BFLOAT16,), least=1.4),
    Target(OVER_PYTORCH, (*BREADTH,), least=1.0, least_mean=1.5),
)


def verdict(ratio: float, least: float, failed_to_replay: bool = False) -> str:
    if failed_to_replay:
        return NOT_REPLAYED
    return "met" if ratio >= least else "MISSED"


def format_target(target: Target, rows: Sequence[Row]) -> list[list[str]]:
    own = [row for row in rows if row.workload in target.workloads]
    outcomes = compare(own, target.comparison)
    cells = [
        [
            f"{each.row.runner} over {each.fastest_peer}",
            name,
            str(each.speedup),
            f"{target.least:.2f}x",
            verdict(each.speedup.median, target.least, each.row.failed_to_replay),
        ]
        for name, each in outcomes.items()
    ]
    # The target is the mean over all of them, so a subset cannot be judged.
    if target.least_mean and len(outcomes) == len(target.workloads):
        mean = mean_speedup(outcomes.values())
        failed_to_replay = any(each.row.failed_to_replay for each in outcomes.values())
        figures = f"{mean:.2f}x", f"{target.least_mean:.2f}x"
        judged = verdict(mean, target.least_mean, failed_to_replay)
        cells.append([str(target.comparison), "geometric mean", *figures, judged])
    return cells


def format_cosines(rows: Sequence[Row]) -> list[str]:
    """Kiln's embeddings must on average be as near to float32's as those of every peer."""
    quantized = [row for row in rows if row.samples.cosines and row.runner != REFERENCE]

    def judge(row: Row) -> str:
        peers = [
            fmean(each.samples.cosines)
            for each in quantized
            if each.workload == row.workload and RUNNERS[each.runner].engine
        ]
        is_judged = peers and not RUNNERS[row.runner].engine
        return verdict(fmean(row.samples.cosines), max(peers)) if is_judged else ""

    cells = [
        [
            row.workload,
            row.runner,
            *(f"{summary(row.samples.cosines):.5f}" for summary in (fmean, min)),
            judge(row),
        ]
        for row in quantized
    ]
    headers = ("embeddings", "runner", "mean cosine to float32", "lowest", "as near as the peers")
    return [format_table(cells, headers, names=2)] if cells else []


def format_costs(rows: Sequence[Row]) -> list[str]:
    """Kiln's tensors may take no more memory than eager's, and its start little more time."""
    eager = {row.workload: row for row in rows if row.runner == REFERENCE}

    def costs(own: Row, peer: Row) -> list[str]:
        delay = own.cold_seconds - peer.cold_seconds
        return [
            own.workload,
            f"{own.samples.tensor_bytes / peer.samples.tensor_bytes:.2f}x",
            verdict(peer.samples.tensor_bytes, own.samples.tensor_bytes),
            f"{delay:+.2f} s",
            verdict(COLD_START_ALLOWANCE, delay),
        ]

    measured = [row for row in rows if row.runner == "kiln" and row.samples.tensor_bytes]
    cells = [costs(row, eager[row.workload]) for row in measured]
    headers = ("over eager", "tensors' peak", "at most 1.00x", "cold start")
    return [format_table(cells, (*headers, f"at most +{COLD_START_ALLOWANCE} s"))] if cells else []


def format_targets(rows: Sequence[Row]) -> list[str]:
    cells = [line for target in TARGETS for line in format_target(target, rows)]
    headers = ("target", "workload", "speed-up", "at least", "verdict")
    speeds = [format_table(cells, headers, names=2)] if cells else []
    return [*speeds, *format_costs(rows), *format_cosines(rows)]
