"""Turns the samples of each width into tables."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median

from benchmarks.decoding.tasks import TASKS, WIDTHS
from benchmarks.measure import Samples
from benchmarks.report import LEAST_REPLAYED_SHARE, Ratio, format_table, speedup
from benchmarks.targets import verdict

KILN = "kiln"
MOST_MEMORY = 1.15


@dataclass
class Width:
    bits: int
    activations: str
    weight_bytes: int
    # By task, and then by runner.
    samples: dict[str, dict[str, Samples]] = field(default_factory=dict)
    # Of the timed tokens that Kiln decoded.
    replayed_share: float | None = None
    # Above an empty process: after the first task's warm-up, and after all rounds.
    resident_bytes: tuple[int, int] = (0, 0)
    trimmed_bytes: int = 0
    perplexity: float | None = None
    peer_perplexity: float | None = None


def format_rate(task: str, own: Samples) -> str:
    return f"{TASKS[task].tokens / median(itertools.chain(*own.steady_seconds)):.1f}"


def format_task(name: str, widths: Sequence[Width]) -> list[list[str]]:
    task, cells, ratios, any_failed = TASKS[name], [], [], False
    for width in (each for each in widths if name in each.samples):
        peers = dict(width.samples[name])
        own = peers.pop(KILN)
        line = [name, f"{width.bits} bits", format_rate(name, own)]
        if not peers:
            cells.append(line + [""] * 5)
            continue
        outcomes: dict[str, Ratio] = {peer: speedup(own, theirs) for peer, theirs in peers.items()}
        peer, ratio = min(outcomes.items(), key=lambda outcome: outcome[1].median)
        failed_to_replay = task.new_tokens > 0 and width.replayed_share < LEAST_REPLAYED_SHARE
        any_failed |= failed_to_replay
        ratios.append(ratio.median)
        judged = f"{task.least:.2f}x", verdict(ratio.median, task.least, failed_to_replay)
        title = f"{peer} {WIDTHS[width.bits]}"
        cells.append([*line, format_rate(name, peers[peer]), title, str(ratio), *judged])
    # The target is the mean over all of them, so a subset cannot be judged.
    if task.least_mean and len(ratios) == len(WIDTHS):
        mean = geometric_mean(ratios)
        judged = f"{task.least_mean:.2f}x", verdict(mean, task.least_mean, any_failed)
        cells.append([name, "geometric mean", "", "", "", f"{mean:.2f}x", *judged])
    return cells


def format_width(width: Width) -> list[str]:
    shares = [each / width.weight_bytes for each in width.resident_bytes]
    return [
        f"{width.bits} bits",
        width.activations,
        *(f"{each:.3f}" if each else "" for each in (width.perplexity, width.peer_perplexity)),
        "" if width.replayed_share is None else f"{width.replayed_share:.0%}",
        f"{width.weight_bytes / 2**20:.0f} MiB",
        *(f"{share:.2f}x" for share in shares),
        f"{width.trimmed_bytes / width.weight_bytes:.2f}x",
        verdict(MOST_MEMORY, max(shares)) if width.bits < 16 else "",
    ]


def format_report(widths: Sequence[Width], float32_perplexity: float | None) -> str:
    speeds = [line for name in TASKS for line in format_task(name, widths)]
    speed_headers = (
        *("task", "width", "Kiln, tokens/s", "peer, tokens/s"),
        *("faster peer", "speed-up", "at least", "verdict"),
    )
    width_headers = (
        *("width", "activations", "perplexity", "llama.cpp's", "replayed", "weights"),
        *("resident, first", "last", "trimmed", f"at most {MOST_MEMORY}x"),
    )
    notes = [
        f"decoding: {TASKS['decoding'].tokens} tokens from an empty cache;"
        f" prompt: {TASKS['prompt'].tokens} tokens",
        "Kiln's time is all of a greedy `generate()`; llama-bench does not choose tokens",
        "speed-up: the peer's time over Kiln's in the same round; median (lowest to highest)",
        "resident: Kiln's memory above an empty process, over the weights' bytes; after the first"
        " task's warm-up, after all rounds, and after `malloc_trim`, which is not judged",
    ]
    if float32_perplexity:
        notes.append(f"eager's perplexity in float32 is {float32_perplexity:.3f}")
    return "\n\n".join(
        [
            format_table(speeds, speed_headers, names=2),
            format_table([*map(format_width, widths)], width_headers, names=2),
            "\n".join(f"- {note}" for note in notes),
        ]
    )
