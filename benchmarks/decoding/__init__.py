"""Compares SmolLM2-135M through `generate()` on Kiln with llama.cpp, in 16, 8 and 4 bits."""

import argparse
import hashlib
import json
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import asdict
from functools import partial

import torch

from benchmarks.agreement import DisagreementError
from benchmarks.arguments import output_file, positive
from benchmarks.cache import cached
from benchmarks.decoding import in_kiln, perplexity
from benchmarks.decoding.llama_cpp import SETTINGS, Build, ToolError
from benchmarks.decoding.report import KILN, Width, format_report
from benchmarks.decoding.tasks import SMOLLM2, TASKS, WIDTHS
from benchmarks.measure import Samples, orders
from benchmarks.report import cpu_name
from benchmarks.worker import silence_libraries

# Weights are packed, and calls replayed, only after the first few.
WARM_TURNS = 2
# Replayed ones: the model's step, and the choice of a token.
CALLS_PER_TOKEN = 2
# If llama.cpp's perplexity in 16 bits is this near to eager's, the two have read the same tokens.
PERPLEXITY_TOLERANCE = 0.01


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench decoding", description=__doc__)
    add = parser.add_argument
    add(
        "--llama-cpp",
        type=Build.in_folder,
        metavar="FOLDER",
        help="CMake's build folder of llama.cpp; without it, Kiln runs alone",
    )
    add("--bits", type=int, nargs="+", choices=WIDTHS, default=[*WIDTHS], help="default: all")
    add("--tasks", nargs="+", choices=TASKS, default=[*TASKS], help="default: both")
    add(
        "--activations",
        choices=("float32", "bfloat16"),
        default="bfloat16",
        help="of the quantized models (default: %(default)s)",
    )
    add("--rounds", type=positive, default=5, help="turns for each runner (default: %(default)s)")
    add(
        "--chunks",
        type=positive,
        default=8,
        help=f"of {perplexity.CONTEXT} tokens, for the perplexity (default: %(default)s)",
    )
    add("--no-perplexity", action="store_const", const=0, dest="chunks", help="only time")
    add("--json", type=output_file, metavar="FILE", help="also write the figures and all samples")
    return parser.parse_args(argv)


def kept_perplexity(name: str, chunks: int, compute: Callable[[], float]) -> float:
    """A peer's, which is the same on every run. The text differs between versions of Python."""
    digest = hashlib.sha256(perplexity.text().encode()).hexdigest()[:8]
    file = f"{SMOLLM2.name}-{name}-perplexity-{digest}-{chunks}.txt"
    return float(cached(file, lambda path: path.write_text(repr(compute()))).read_text())


def float32_perplexity(tokens: torch.Tensor, chunks: int) -> float:
    def compute() -> float:
        model = in_kiln.load(32, torch.float32, torch.device("cpu"))
        return perplexity.perplexity(model, perplexity.split(tokens, chunks))

    return kept_perplexity("float32", chunks, compute)


def measure(bits: int, tokens: torch.Tensor, arguments: argparse.Namespace) -> Width:
    peer, form, chunks = arguments.llama_cpp, WIDTHS[bits], arguments.chunks
    activations = "bfloat16" if bits == 16 else arguments.activations
    runners = (KILN, *SETTINGS) if peer else (KILN,)
    tasks = {name: task for name, task in TASKS.items() if name in arguments.tasks}

    # A forked process would count the libraries' pages as the model's when it first touched them.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def call(function: Callable[..., object], *values: object) -> object:
            return process.submit(function, *values).result()

        weight_bytes = call(in_kiln.set_up, bits, getattr(torch, activations), tokens.tolist())
        width = Width(bits, activations, weight_bytes)
        first_bytes = None
        for name, task in tasks.items():
            *_, turn = [call(in_kiln.take_turn, task) for _ in range(WARM_TURNS)]
            first_bytes = first_bytes or turn.resident_bytes
            samples = width.samples[name] = {runner: Samples() for runner in runners}
            replayed_calls = 0
            for order in orders(f"{bits} bits, {name}", runners, arguments.rounds):
                for runner in order:
                    if runner == KILN:
                        turn = call(in_kiln.take_turn, task)
                        replayed_calls += turn.replayed_calls
                    seconds = turn.seconds if runner == KILN else peer.seconds(form, runner, task)
                    samples[runner].steady_seconds.append(seconds)
            if task.new_tokens:
                calls = CALLS_PER_TOKEN * task.new_tokens * task.repeats * arguments.rounds
                width.replayed_share = replayed_calls / calls
        width.resident_bytes = first_bytes, turn.resident_bytes
        width.trimmed_bytes = call(in_kiln.trimmed_bytes)
        call(in_kiln.check_results)
        if chunks:
            width.perplexity = call(in_kiln.own_perplexity, chunks)

    if peer and chunks:
        width.peer_perplexity = kept_perplexity(
            form, chunks, partial(peer.perplexity, form, chunks)
        )
    return width


def check_same_tokens(width: Width, expected: float | None) -> None:
    actual = width.peer_perplexity
    if width.bits == 16 and actual and abs(actual / expected - 1) > PERPLEXITY_TOLERANCE:
        raise DisagreementError(
            f"llama.cpp's perplexity is {actual:.3f} and eager's {expected:.3f},"
            " so the two did not read the same tokens"
        )


def main(argv: Sequence[str]) -> None:
    arguments = parse_arguments(argv)
    silence_libraries()
    tokens = in_kiln.text_tokens()
    if arguments.chunks > (most := len(tokens) // perplexity.CONTEXT):
        sys.exit(f"--chunks is {arguments.chunks}, and the text has only {most}")
    reference = float32_perplexity(tokens, arguments.chunks) if arguments.chunks else None

    widths, failures = [], []
    for bits in dict.fromkeys(arguments.bits):
        try:
            width = measure(bits, tokens, arguments)
            check_same_tokens(width, reference)
        except (DisagreementError, BrokenExecutor, ToolError) as error:
            failures.append(f"{bits} bits failed: {error}")
        else:
            widths.append(width)

    machine = f"{cpu_name()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"
    if widths:
        print(f"{SMOLLM2.title} on {machine}", format_report(widths, reference), sep="\n\n")
    if arguments.json:
        document = {
            "machine": machine,
            "widths": widths,
            "float32_perplexity": reference,
            "failures": failures,
        }
        arguments.json.write_text(json.dumps(document, indent=2, default=asdict) + "\n")
    if failures:
        sys.exit("\n".join(failures))
