"""Draws the README's chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import Machine, Row, headline

# A runner's label and colour.
BARS = {"kiln": ("Kiln", "#f0a070"), "kiln-replay": ("Kiln, replayed", "#d9541e")}
# Longer bars are truncated, and keep their figure.
LONGEST = 4.0


def draw_chart(machine: Machine, rows: Sequence[Row], path: Path) -> None:
    columns = headline(rows)
    peers: dict[str, str] = {}
    for own in columns.values():
        for name, each in own.items():
            peers.setdefault(name, each.fastest_peer)
    names = list(peers)
    figure = Figure(figsize=(7.5, 1.2 + 0.4 * len(names)), layout="constrained")
    axes = figure.subplots()
    for place, (runner, (label, colour)) in enumerate(BARS.items()):
        if not (own := {name: each.speedup.median for name, each in columns[runner].items()}):
            continue
        bars = axes.barh(
            [names.index(name) + (place - 0.5) * 0.38 for name in own],
            [min(speedup, LONGEST) for speedup in own.values()],
            height=0.36,
            color=colour,
            label=label,
        )
        axes.bar_label(bars, [f"{speedup:.2f}" for speedup in own.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), [f"{name} ({peer})" for name, peer in peers.items()])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(f"speed-up over the best peer, on {machine.threads} threads of {machine.cpu}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kiln"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
