"""Compares the CUDA target's values with CUDA eager's, and times it beside eager and Inductor."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import wait

import torch
from tabulate import tabulate

import torch_kiln
from benchmarks.arguments import positive
from benchmarks.gpu import bandwidth, timing, values
from benchmarks.gpu.timing import GPU_WORKLOADS, INDUCTORS, OWN, RUNNERS, Timings, speedup
from benchmarks.report import format_duration
from benchmarks.runners import REFERENCE

# A peer that is still compiling then is left out, so that the whole check takes under ten minutes.
COMPILE_SECONDS = 240
DEVICE_RUNNERS = ("kiln", "kiln-replay")

Results = dict[str, dict[str, Timings]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    for option, table in (("--workloads", GPU_WORKLOADS), ("--runners", RUNNERS)):
        parser.add_argument(option, nargs="*", choices=table, default=list(table))
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    parser.add_argument(
        "--rows", type=positive, default=2**18, help="for streaming kernels; default: %(default)s"
    )
    return parser.parse_args()


def over_inductor(timings: dict[str, Timings], runner: str) -> float | None:
    peers = [timings[each] for each in INDUCTORS if each in timings and not timings[each].failure]
    return min((speedup(timings[runner], peer) for peer in peers), default=None)


def rows(results: Results) -> Iterator[tuple[object, ...]]:
    for name, timings in results.items():
        for runner, own in timings.items():
            if own.failure:
                yield name, runner, own.failure.splitlines()[0][:60]
                continue
            yield (
                *(name, runner, format_duration(own.cold_seconds)),
                format_duration(statistics.median(own.step_seconds)),
                speedup(own, timings[REFERENCE]),
                over_inductor(timings, runner) if runner in OWN else None,
                own.graph_runs or None,
            )


def targets(results: Results, shares: dict[str, tuple[float, float]]) -> Iterator[str]:
    def line(title: str, figure: float, is_met: bool) -> str:
        return f"{'met   ' if is_met else 'MISSED'} {title}: {figure:.2f}"

    lowest = min(own for own, _ in shares.values())
    yield line("streaming kernels, at least 0.8 of the bandwidth", lowest, lowest >= 0.8)
    delays, best = [], {}
    for name, timings in results.items():
        passed = [each for each in DEVICE_RUNNERS if each in timings and not timings[each].failure]
        delays += (timings[each].cold_seconds - timings[REFERENCE].cold_seconds for each in passed)
        if ratios := list(filter(None, (over_inductor(timings, each) for each in passed))):
            best[name] = max(ratios)
    if delays:
        yield line("cold start, at most 1 s over eager's", max(delays), max(delays) <= 1)
    if best:
        mean = statistics.geometric_mean(best.values())
        yield line(f"over Inductor, at least 1.0 in the mean of {len(best)}", mean, mean >= 1)
    if changing := best.get("bert-shapes"):
        yield line("over Inductor at changing shapes, at least 1.5", changing, changing >= 1.5)


def main() -> None:
    options = parse_arguments()
    try:
        torch_kiln.device(target="cuda")
    except RuntimeError as error:
        sys.exit(str(error))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    runners = list(dict.fromkeys([REFERENCE, *options.runners]))
    started = {name: timing.start_inductors(name, runners) for name in options.workloads}
    try:
        with timing.new_process() as process:
            failures = process.submit(values.failures).result()
        total = len(values.CASES) + 1
        print(f"{total - len(failures)} of {total} checks of values pass", *failures, sep="\n")
        sys.stdout.flush()
        wait([turn for each in started.values() for _, turn in each.values()], COMPILE_SECONDS)
        for peers in started.values():
            for worker, turn in peers.values():
                if not turn.done():
                    worker.stop()
        shares = bandwidth.shares(options.rows)
        results = {
            name: timing.measure(name, runners, options.rounds, started[name]) for name in started
        }
    finally:
        for worker, _ in (each for peers in started.values() for each in peers.values()):
            worker.stop()

    kernels = [(name, *each) for name, each in shares.items()]
    headers = ("Cold start", "Step", "Over eager", "Over Inductor", "Runs of CUDA graphs")
    print(
        tabulate(kernels, ("Share of a copy's bandwidth", "Kiln", "Eager"), floatfmt=".0%"),
        tabulate(rows(results), ("Workload", "Runner", *headers), floatfmt=".2f"),
        "\n".join(targets(results, shares)),
        sep="\n\n",
    )
    failures += (
        f"{name} under {runner}: {own.failure}"
        for name, timings in results.items()
        for runner, own in timings.items()
        if runner in OWN and own.failure
    )
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
