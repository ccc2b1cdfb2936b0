"""The `kiln` command."""

import argparse
import signal
from collections.abc import Sequence

import torch_kiln
from torch_kiln import _demo


def step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 2, got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kiln", description="A lazy device and graph compiler for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"kiln {torch_kiln.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "train a small GPT, sample from it, and compare Kiln with eager PyTorch"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--steps", type=step_count, default=700, help="training steps (default: %(default)s)"
    )
    demo.set_defaults(run=lambda arguments: _demo.run(arguments.steps))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
