"""The `kiln` command."""

import argparse
import contextlib
import os
import platform
import runpy
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import torch_kiln
from torch_kiln import _demo, metrics
from torch_kiln._build_info import LLVM_VERSION
from torch_kiln._extension import core
from torch_kiln.xla import _launch, _steps


def step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 2, got {text!r}")
    return int(text)


def script_file(text: str) -> str:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return text


def report_file(text: str) -> Path:
    """Checked before the script runs, and absolute in case the script changes directory."""
    path = Path(text).absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write the file {text!r}")
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"{text!r} is a script; name an HTML file before it")
    return path


def warn_if_unused(
    kind: type[BaseException] | None, error: BaseException | None, _: object
) -> None:
    """Some libraries silently move a model back to the CPU."""
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        return
    torch_kiln.wait_device_ops()
    if _launch.has_started_replicas:
        return
    # A script may have cleared either.
    if not (metrics.counter_value("ExecuteComputation") or core.graph_count()):
        print(
            'kiln: warning: nothing ran on the device. Move the model to "kiln", or pass'
            ' device="kiln" (to Lightning, strategy="kiln").',
            file=sys.stderr,
        )


def run_script(arguments: argparse.Namespace) -> None:
    torch_kiln.device()
    if arguments.xla:
        torch_kiln.xla.install(force=True)
    sys.argv = [arguments.script, *arguments.arguments]
    sys.path[0] = str(Path(arguments.script).resolve().parent)
    with contextlib.ExitStack() as stack:
        if arguments.report:
            explanation = stack.enter_context(torch_kiln.explain())
            stack.callback(explanation.html, arguments.report)
        stack.push(warn_if_unused)
        # The script's variables are still alive when its last work runs.
        variables = runpy.run_path(arguments.script, run_name="__main__")
        _steps.finish_closures()
        torch_kiln.wait_device_ops()
        del variables


def manage_cache(arguments: argparse.Namespace) -> None:
    try:
        folder, files, size, limit = core.disk_cache_info()
        if arguments.action == "clear":
            core.clear_disk_cache()
    except (RuntimeError, ValueError) as error:
        sys.exit(f"kiln cache: {error}")
    name = folder.decode(errors="backslashreplace") or "no folder (set KILN_CACHE_DIR)"
    usage = f"{files:,} kernels, {size / 2**20:.1f} MiB"
    if arguments.action == "clear":
        print(f"{name}: removed {usage}")
    else:
        print(f"{name}: {usage} of at most {limit / 2**20:.0f} MiB")


def describe_installation() -> str:
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("KILN_")]
    lines = (
        f"kiln {torch_kiln.__version__}",
        f"PyTorch {torch.__version__}, LLVM {LLVM_VERSION}, Python {platform.python_version()}",
        f"{platform.platform()}, {core.host_isa()}, {torch.get_num_threads()} threads",
        *sorted(settings),
    )
    return "\n".join(lines)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kiln",
        description="A lazy device and graph compiler for PyTorch.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version",
        action="version",
        version=describe_installation(),
        help="show what a bug report needs",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    demo = add_command(
        "demo", "train a small GPT, sample from it, and compare Kiln with eager PyTorch"
    )
    demo.add_argument(
        "--steps", type=step_count, default=700, help="training steps (default: %(default)s)"
    )
    demo.set_defaults(run=lambda arguments: _demo.run(arguments.steps))

    run = add_command("run", "register the device, and run a Python script")
    run.add_argument("--xla", action="store_true", help="provide a replacement for torch_xla")
    run.add_argument("--report", type=report_file, metavar="FILE", help="write an HTML report")
    run.add_argument("script", type=script_file, metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS").required = False
    run.set_defaults(run=run_script)

    cache = add_command("cache", "show or empty the disk cache")
    cache.add_argument("action", choices=("info", "clear"))
    cache.set_defaults(run=manage_cache)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
