"""Compares the requests that two threads of one core each serve with those that one serves."""

import argparse
import itertools
import operator
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.agreement import check_agreement
from benchmarks.arguments import positive
from benchmarks.report import LEAST_REPLAYED_SHARE, Ratio, cpu_name, format_table
from benchmarks.runners import REFERENCE, RUNNERS, Overheads, Runner
from benchmarks.targets import verdict
from benchmarks.workloads import COLD_STEPS, LEARNING_STEPS

SERVING_RUNNERS = (REFERENCE, "kiln", "kiln-replay")
LEAST_GAIN = 1.7
BLOCKS, WIDTH, ROWS = 4, 256, 128

Serve = Callable[[Tensor], np.ndarray]


@dataclass
class Rates:
    """Requests in a second, by round."""

    alone: list[float] = field(default_factory=list)
    together: list[float] = field(default_factory=list)
    # Of the time of a thread that is alone, by round.
    shares_in_cuts: list[float] = field(default_factory=list)
    # Of the requests of the threads together, by round.
    replayed_shares: list[float] = field(default_factory=list)


def server(runner: Runner) -> Serve:
    """The model has few and large operators, since Python's part of a request holds the GIL."""
    torch.manual_seed(0)
    blocks = (
        (nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        for _ in range(BLOCKS)
    )
    device = runner.device()
    predict = runner.compile_step(nn.Sequential(*itertools.chain(*blocks)).to(device).eval())
    return torch.no_grad()(lambda request: predict(request.to(device)).cpu().numpy())


def one_core_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))


def measure(runners: Sequence[str], rounds: int, requests: int) -> dict[str, Rates]:
    """Each thread serves `requests` in a turn. Raises if an answer differs from eager's."""
    servers = {name: server(RUNNERS[name]) for name in runners}
    # Each thread has its own, so that the other's answer cannot pass.
    inputs = [torch.randn(ROWS, WIDTH) for _ in range(2)]
    expected = [*map(servers[REFERENCE], inputs)]
    rates = {name: Rates() for name in runners}

    def take_turn(name: str, thread_count: int, count: int) -> tuple[float, Overheads | None]:
        def serve_all(request: Tensor) -> list[np.ndarray]:
            return [servers[name](request) for _ in range(count)]

        before, start = RUNNERS[name].overheads(), time.perf_counter()
        serving = [threads[each].submit(serve_all, inputs[each]) for each in range(thread_count)]
        answers = [each.result() for each in serving]
        seconds = time.perf_counter() - start
        for own, right in zip(answers, expected, strict=False):
            for answer in own:
                check_agreement(name, answer, right, 1e-4)
        return seconds, before and RUNNERS[name].overheads().since(before)

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        threads = [stack.enter_context(one_core_thread()) for _ in inputs]
        for name in runners:
            take_turn(name, 2, COLD_STEPS + LEARNING_STEPS)
        for _, (name, own) in itertools.product(range(rounds), rates.items()):
            seconds, overheads = take_turn(name, 1, requests)
            own.alone.append(requests / seconds)
            if overheads:
                own.shares_in_cuts.append(overheads.cut_seconds / seconds)
            seconds, overheads = take_turn(name, 2, requests)
            own.together.append(2 * requests / seconds)
            if RUNNERS[name].replays:
                own.replayed_shares.append(overheads.replayed_calls / (2 * requests))
    return rates


def format_row(name: str, own: Rates) -> list[str]:
    gain = Ratio.of([*map(operator.truediv, own.together, own.alone)])
    failed_to_replay = median(own.replayed_shares or [1]) < LEAST_REPLAYED_SHARE
    return [
        name,
        *(f"{median(rates):.0f}/s" for rates in (own.alone, own.together)),
        str(gain),
        f"{median(own.shares_in_cuts):.0%}" if own.shares_in_cuts else "",
        "" if name == REFERENCE else verdict(gain.median, LEAST_GAIN, failed_to_replay),
    ]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench threads", description=__doc__)
    parser.add_argument(
        "--runners",
        nargs="+",
        choices=SERVING_RUNNERS,
        default=SERVING_RUNNERS,
        help=f"{REFERENCE} always runs, as the reference",
    )
    parser.add_argument("--rounds", type=positive, default=7, help="default: %(default)s")
    parser.add_argument(
        "--requests",
        type=positive,
        default=25,
        help="for a thread in a turn (default: %(default)s)",
    )
    arguments = parser.parse_args(argv)

    runners = [*dict.fromkeys([REFERENCE, *arguments.runners])]
    rates = measure(runners, arguments.rounds, arguments.requests)
    print(f"{cpu_name()}, PyTorch {torch.__version__}")
    print(f"A request is {ROWS} rows through {BLOCKS} feed-forward blocks of width {WIDTH}.\n")
    headers = ("runner", "one thread", "two", "gain", "time in cuts", f"at least {LEAST_GAIN}x")
    print(format_table([*itertools.starmap(format_row, rates.items())], headers))
