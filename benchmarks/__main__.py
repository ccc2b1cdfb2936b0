"""Runs each workload under eager PyTorch, torch.compile (Inductor), other peers and Kiln."""

import argparse
import importlib
import importlib.util
import json
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks.agreement import DisagreementError
from benchmarks.arguments import output_file, positive
from benchmarks.chart import draw_chart
from benchmarks.measure import measure
from benchmarks.report import (
    PEERS,
    Row,
    format_report,
    format_rows,
    read_rows,
    summarize,
    this_machine,
)
from benchmarks.runners import REFERENCE, RUNNERS, Runner
from benchmarks.targets import format_targets
from benchmarks.worker import census_of
from benchmarks.workloads import (
    BREADTH,
    DEFAULT_WORKLOADS,
    ENGINE_RUNNERS,
    IN_BFLOAT16,
    JAX_RUNNERS,
    KILN_RUNNERS,
    MODELS,
    PRETRAINED_FLOAT32,
    PRETRAINED_INT8,
    READING_PROGRAMS,
    SMALL_STEPS,
    WORKLOADS,
    Workload,
)

# Each is a module with a main(argv).
OTHER_SUITES = (
    "kernels",
    "growth",
    "capture",
    "threads",
    "embeddings",
    "containers",
    "survey",
    "programs",
    "decoding",
)
# Parts of this suite: their workloads, and their runners.
PARTS = {
    "small": (
        (*SMALL_STEPS, "mlp", "rnn", "replay-add"),
        ("eager-fused", "inductor-step", "inductor-step-cpp", *JAX_RUNNERS, "kiln", "kiln-replay"),
    ),
    "reads": (READING_PROGRAMS, ("kiln",)),
    "headline": (MODELS, (*PEERS, *KILN_RUNNERS)),
    "breadth": ((*BREADTH,), ("inductor", "kiln")),
    "engines": ((*PRETRAINED_FLOAT32, *PRETRAINED_INT8), (*ENGINE_RUNNERS, *KILN_RUNNERS)),
    "precision": ((*IN_BFLOAT16,), ("eager-fused", *KILN_RUNNERS)),
}


def earlier_rows(text: str) -> list[Row]:
    try:
        return read_rows(Path(text))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read figures from {text!r}: {error}") from error


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=f"Parts of this suite, as `./dev bench PART [OPTIONS]`: {', '.join(PARTS)}."
        f" Other suites, as `./dev bench SUITE [--help]`: {', '.join(OTHER_SUITES)}.",
    )
    is_part = bool(argv) and argv[0] in PARTS
    workloads, runners = PARTS[argv[0]] if is_part else (DEFAULT_WORKLOADS, RUNNERS)
    for option, table, default, note in (
        ("--workloads", WORKLOADS, workloads, ""),
        ("--runners", RUNNERS, runners, f"; {REFERENCE} always runs, as the reference"),
    ):
        parser.add_argument(
            option,
            nargs="*",
            choices=table,
            default=list(default),
            metavar="NAME",
            help=f"any of %(choices)s (default: {', '.join(default)}){note}",
        )
    parser.add_argument(
        "--rounds", type=positive, default=7, help="turns for each runner (default: %(default)s)"
    )
    parser.add_argument(
        "--cold-starts",
        type=positive,
        default=1 if is_part else 3,
        help="fresh processes for eager and the device; the others get one (default: %(default)s)",
    )
    parser.add_argument(
        "--json", type=output_file, metavar="FILE", help="also write the figures and all samples"
    )
    parser.add_argument("--chart", type=output_file, metavar="FILE.svg", help="also draw a chart")
    parser.add_argument(
        "--earlier",
        type=earlier_rows,
        default=[],
        metavar="FILE",
        help="an earlier run's --json, for the workloads that this one does not measure",
    )
    parser.add_argument(
        "--inductor-cache",
        type=Path,
        metavar="FOLDER",
        help="keep Inductor's work there; a later run is quicker, and its starts are not cold",
    )
    return parser.parse_args(argv[1:] if is_part else argv)


def installed(names: Sequence[str], table: Mapping[str, Workload | Runner]) -> list[str]:
    """Skips, with a note, those that need a missing module."""
    kept = []
    for name in dict.fromkeys(names):
        if missing := [each for each in table[name].needs if not importlib.util.find_spec(each)]:
            note = f"skipping {name}: install the `bench` extra for {' and '.join(missing)}"
            print(note, file=sys.stderr)
        else:
            kept.append(name)
    return kept


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in OTHER_SUITES:
        importlib.import_module(f"benchmarks.{argv[0]}").main(argv[1:])
        return
    arguments = parse_arguments(argv)
    chosen = {REFERENCE, *installed(arguments.runners, RUNNERS)}
    names = installed(arguments.workloads, WORKLOADS)
    # A workload's rows are kept or replaced together, so that no ratio spans two runs.
    rows, failures = [row for row in arguments.earlier if row.workload not in names], []
    for name in names:
        runners = [runner for runner in WORKLOADS[name].runners if runner in chosen]
        try:
            samples = measure(
                name, runners, arguments.rounds, arguments.cold_starts, arguments.inductor_cache
            )
            census = census_of(name) if WORKLOADS[name].has_census else None
        except (DisagreementError, BrokenExecutor) as error:
            failures.append(f"{name} failed: {error}")
            continue
        own = summarize(name, samples, census)
        print(format_rows(own), end="\n\n", file=sys.stderr, flush=True)
        rows += own

    machine = this_machine(rows) if rows else None
    if machine:
        print(format_report(machine, rows), *format_targets(rows), sep="\n\n")
    if arguments.json:
        document = {"machine": machine, "rows": rows, "failures": failures}
        arguments.json.write_text(json.dumps(document, indent=2, default=asdict) + "\n")
    if machine and arguments.chart:
        draw_chart(machine, rows, arguments.chart)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
