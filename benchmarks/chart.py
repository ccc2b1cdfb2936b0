"""Draws the README's chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import Machine, Row
from benchmarks.workloads import WORKLOADS

# A runner's label and colour.
BARS = {
    "inductor": ("torch.compile", "#9fb3c8"),
    "inductor-max": ("torch.compile, frozen and autotuned", "#52708f"),
    "kiln": ("Kiln", "#d9541e"),
}
# Longer bars are cut, and keep their figure.
LONGEST = 4.0


def draw_chart(machine: Machine, rows: Sequence[Row], path: Path) -> None:
    rows = [row for row in rows if WORKLOADS[row.workload].reads_inside_timer]
    names = list(dict.fromkeys(row.workload for row in rows))
    figure = Figure(figsize=(7.5, 1.2 + 0.5 * len(names)), layout="constrained")
    axes = figure.subplots()
    for place, (runner, (label, colour)) in enumerate(BARS.items()):
        if not (own := [row for row in rows if row.runner == runner]):
            continue
        bars = axes.barh(
            [names.index(row.workload) + (place - 1) * 0.28 for row in own],
            [min(row.speedup.median, LONGEST) for row in own],
            height=0.26,
            color=colour,
            label=label,
        )
        axes.bar_label(bars, [f"{row.speedup.median:.2f}" for row in own], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(f"speed-up over eager, on {machine.threads} threads of {machine.cpu}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kiln"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
