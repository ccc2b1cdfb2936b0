"""Runs each workload under eager PyTorch, torch.compile (Inductor) and Kiln, and compares them."""

import argparse
import json
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks.agreement import DisagreementError
from benchmarks.measure import measure
from benchmarks.report import format_report, summarize, this_machine
from benchmarks.runners import REFERENCE, RUNNERS
from benchmarks.workloads import WORKLOADS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def output_file(text: str) -> Path:
    """Checked before the run, so that a typing error does not cost minutes of results."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    return path


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    for option, table, note in (
        ("--workloads", WORKLOADS, ""),
        ("--runners", RUNNERS, f"; {REFERENCE} always runs, as the reference"),
    ):
        parser.add_argument(
            option,
            nargs="+",
            choices=table,
            default=list(table),
            metavar="NAME",
            help=f"any of %(choices)s (default: all){note}",
        )
    parser.add_argument(
        "--rounds", type=positive, default=7, help="turns for each runner (default: %(default)s)"
    )
    parser.add_argument(
        "--cold-starts",
        type=positive,
        default=3,
        help="fresh processes for each runner but Inductor, which gets one (default: %(default)s)",
    )
    parser.add_argument(
        "--json", type=output_file, metavar="FILE", help="also write the figures and all samples"
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    chosen = {REFERENCE, *arguments.runners}
    rows, failures = [], []
    for name in dict.fromkeys(arguments.workloads):
        runners = [runner for runner in WORKLOADS[name].runners if runner in chosen]
        print(f"{name}: {', '.join(runners)}", file=sys.stderr)
        try:
            rows += summarize(name, measure(name, runners, arguments.rounds, arguments.cold_starts))
        except (DisagreementError, BrokenExecutor) as error:
            failures.append(f"{name} failed: {error}")

    machine = this_machine()
    if rows:
        print(format_report(machine, rows))
    if arguments.json:
        document = {"machine": asdict(machine), "rows": [*map(asdict, rows)], "failures": failures}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
