"""Measures scan against a Python loop, and what torch.compile's backend adds to a call and to a
cold start."""

import argparse
import multiprocessing
import operator
import os
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import torch_kiln
from benchmarks.agreement import check_agreement
from benchmarks.arguments import positive
from benchmarks.report import Ratio, cpu_name, format_duration, format_table
from benchmarks.runners import Runner
from benchmarks.steps import Step
from benchmarks.workloads import WORKLOADS

# Each with its batch size and width.
CELLS = ((nn.RNNCell, 8, 32), (nn.GRUCell, 8, 32), (nn.LSTMCell, 8, 32), (nn.GRUCell, 32, 128))
SCAN_RUNNERS = ("eager", "scan on the CPU", "scan on the device")
COLD_LENGTHS = (10, 100, 1000)
COLD_WORKLOADS = ("gpt2", "bert", "stencil")
ROUND_SECONDS = 0.05


def recurrent_training(cell: tuple[type[nn.Module], int, int], length: int, runner: str) -> Step:
    kind, batch, width = cell
    device = torch_kiln.device() if runner == "scan on the device" else "cpu"
    torch.manual_seed(0)
    module, xs = kind(width, width).to(device), torch.randn(length, batch, width).to(device)
    zeros = torch.zeros(batch, width, device=device)
    init = (zeros, zeros) if kind is nn.LSTMCell else zeros

    def body(state: object, x: Tensor) -> tuple[object, Tensor]:
        state = module(x, state)
        return state, state[0] if kind is nn.LSTMCell else state

    def loop() -> Tensor:
        state, ys = init, []
        for x in xs:
            state, y = body(state, x)
            ys.append(y)
        return torch.stack(ys)

    def step() -> Tensor:
        module.zero_grad()
        ys = loop() if runner == "eager" else torch_kiln.scan(body, init, xs, is_fn_pure=True)[1]
        ys.square().mean().backward()
        return module.weight_hh.grad.cpu()

    return step


def small_call(arguments: int, trains: bool, backend: str) -> Step:
    torch.manual_seed(0)
    tensors = [torch.randn(4, 4, requires_grad=trains) for _ in range(arguments)]
    # Dynamo keeps what it compiles with the code, so each runner gets a copy of that.
    template = lambda *tensors: sum(tensors[1:], tensors[0]).tanh()  # noqa: E731
    function = type(template)(template.__code__.replace(), template.__globals__)
    if backend != "eager":
        function = torch.compile(function, backend=backend)
    if not trains:
        return partial(function, *tensors)
    ones = torch.ones(4, 4)
    return lambda: torch.autograd.grad(function(*tensors), tensors, ones)[0]


def interleave(steps: dict[str, Step], rounds: int) -> dict[str, list[float]]:
    """Each runner's time for a step, by round. The first runner is the reference."""
    results = {name: [step() for _ in range(3)][-1].numpy() for name, step in steps.items()}
    for name, result in results.items():
        check_agreement(name, result, next(iter(results.values())), 1e-4)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
                step()
                calls += 1
            seconds[name].append(elapsed / calls)
    return seconds


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    return str(Ratio.of([*map(operator.truediv, numerators, denominators)]))


def _first_steps(make_step: Callable[[], Step], steps: int) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="kiln-bench-") as cache:
        os.environ.update(KILN_CACHE_DIR=cache, TRANSFORMERS_VERBOSITY="error")
        return timeit.repeat(make_step(), "gc.enable()", repeat=steps, number=1)


def in_fresh_process(function: Callable[..., float], *arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _extra_on_first_step(length: int) -> float:
    first, *later = _first_steps(partial(recurrent_training, CELLS[1], length, SCAN_RUNNERS[2]), 6)
    return first - median(later)


def _cold_start(name: str, backend: str) -> float:
    runner = Runner(compile=partial(torch.compile, backend=backend))
    return sum(_first_steps(partial(WORKLOADS[name].make_step, runner), 3))


def scan_speed(arguments: argparse.Namespace) -> str:
    rows = []
    for cell in CELLS:
        steps = {name: recurrent_training(cell, arguments.length, name) for name in SCAN_RUNNERS}
        eager, *scans = interleave(steps, arguments.rounds).values()
        name = f"{cell[0].__name__}, batch {cell[1]}, width {cell[2]}"
        rows.append([name, format_duration(median(eager)), *(ratio(eager, own) for own in scans)])
    headers = [f"training, {arguments.length} iterations", "eager's loop", *SCAN_RUNNERS[1:]]
    return format_table(rows, headers)


def scan_cold_start(arguments: argparse.Namespace) -> str:
    samples = [
        [in_fresh_process(_extra_on_first_step, length) for length in COLD_LENGTHS]
        for _ in range(arguments.cold_starts)
    ]
    extras = map(format_duration, map(median, zip(*samples, strict=True)))
    row = ["first step, less a later one", *extras]
    return format_table([row], ["iterations", *map(str, COLD_LENGTHS)])


def call_overhead(arguments: argparse.Namespace) -> str:
    backends = ("eager", "inductor", "kiln")
    rows = []
    for count, trains in ((2, False), (32, False), (2, True), (32, True)):
        steps = {backend: small_call(count, trains, backend) for backend in backends}
        seconds = interleave(steps, arguments.rounds)
        name = f"{count} tensors of 4x4, {'forward and backward' if trains else 'inference'}"
        times = [format_duration(median(seconds[backend])) for backend in backends]
        rows.append([name, *times, ratio(seconds["kiln"], seconds["inductor"])])
    return format_table(rows, ["one call", *backends, "kiln / inductor"])


def backend_cold_start(arguments: argparse.Namespace) -> str:
    rows = []
    for name in arguments.workloads:
        samples = [
            [in_fresh_process(_cold_start, name, backend) for backend in ("aot_eager", "kiln")]
            for _ in range(arguments.cold_starts)
        ]
        added = median(kiln - aot_eager for aot_eager, kiln in samples)
        times = map(format_duration, map(median, zip(*samples, strict=True)))
        rows.append([name, *times, f"{added:+.2f} s"])
    return format_table(rows, ["first 3 steps, empty caches", "aot_eager", "kiln", "added"])


PARTS = {
    "scan": scan_speed,
    "scan-cold": scan_cold_start,
    "call": call_overhead,
    "backend-cold": backend_cold_start,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench capture", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=COLD_WORKLOADS, default=COLD_WORKLOADS)
    parser.add_argument("--length", type=positive, default=1000, help="of each scan")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--cold-starts", type=positive, default=3)
    arguments = parser.parse_args(argv)

    print(f"{cpu_name()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    for part in arguments.parts:
        print("\n" + PARTS[part](arguments), flush=True)


if __name__ == "__main__":
    main()
