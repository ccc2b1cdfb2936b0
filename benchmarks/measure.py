"""Interleaves the runners on a workload, so that a change in the machine's load affects all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import trange

from benchmarks.agreement import check_agreement, check_cosines
from benchmarks.limits import sample_limits
from benchmarks.runners import REFERENCE, RUNNERS, Overheads
from benchmarks.worker import Turn, fresh_worker, tensor_peaks_of, wait_until_idle
from benchmarks.workloads import COLD_STEPS, LEARNING_STEPS, WORKLOADS


@dataclass
class Samples:
    """One runner's measurements of one workload."""

    # The workload's first steps together, in each fresh process.
    cold_seconds: list[float] = field(default_factory=list)
    # Each step's time per call, by round.
    steady_seconds: list[list[float]] = field(default_factory=list)
    peak_bytes: int = 0
    # Of all rounds together.
    overheads: Overheads | None = None
    # The machine's FMA peak and read bandwidth, by round.
    limits: list[tuple[float, float]] = field(default_factory=list)
    # Of each embedding to eager's, for a workload that compares them.
    cosines: list[float] = field(default_factory=list)
    # Of one step's tensors, for a workload that compares them.
    tensor_bytes: int = 0


def orders(title: str, runners: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    """One for each round. Nobody always runs right after the same neighbour."""
    for each in trange(rounds, desc=f"{title}: rounds", leave=False, disable=None):
        yield runners[::-1] if each % 2 else runners


def measure(
    name: str,
    runners: Sequence[str],
    rounds: int,
    cold_starts: int,
    inductor_cache: Path | None = None,
) -> dict[str, Samples]:
    """`runners` must include the reference. Raises if any result differs from the reference's."""
    workload = WORKLOADS[name]
    samples = {runner: Samples() for runner in runners}
    at_start: dict[str, Overheads | None] = {}

    def take_turns(workers: dict[str, Callable[[int], Turn]], steps: int) -> dict[str, Turn]:
        turns = {runner: take_turn(steps) for runner, take_turn in workers.items()}
        expected, tolerance = turns[REFERENCE], workload.tolerance
        for runner, turn in turns.items():
            if workload.compares_embeddings:
                cosines = check_cosines(runner, turn.embeddings, expected.embeddings, tolerance)
                samples[runner].cosines += cosines
            else:
                check_agreement(runner, turn.last_result, expected.last_result, tolerance)
        return turns

    def start_cold(stack: ExitStack, chosen: Sequence[str]) -> dict[str, Callable[[int], Turn]]:
        workers = {
            runner: stack.enter_context(fresh_worker(name, runner, inductor_cache))
            for runner in chosen
        }
        for runner, turn in take_turns(workers, COLD_STEPS).items():
            samples[runner].cold_seconds.append(sum(turn.seconds))
            at_start[runner] = turn.overheads
        return workers

    for _ in trange(cold_starts - 1, desc=f"{name}: cold starts", leave=False, disable=None):
        with ExitStack() as stack:
            start_cold(stack, [each for each in runners if RUNNERS[each].repeats_cold_start])

    # The last processes stay for all rounds, so that Inductor compiles only once.
    with ExitStack() as stack:
        workers = start_cold(stack, runners)
        replays = any(RUNNERS[runner].replays for runner in runners)
        if warm_steps := max(workload.warm_steps, LEARNING_STEPS if replays else 0):
            # All take them, or their weights would be at different steps.
            turns = take_turns(workers, warm_steps)
            at_start |= {runner: turn.overheads for runner, turn in turns.items()}
        for order in orders(name, runners, rounds):
            limits = sample_limits()
            wait_until_idle()
            in_order = {runner: workers[runner] for runner in order}
            for runner, turn in take_turns(in_order, workload.steps_per_round).items():
                samples[runner].limits.append(limits)
                per_call = [seconds / workload.calls_per_step for seconds in turn.seconds]
                samples[runner].steady_seconds.append(per_call)
                samples[runner].peak_bytes = turn.peak_bytes
                if turn.overheads is not None:
                    samples[runner].overheads = turn.overheads.since(at_start[runner])
    if workload.compares_costs and "kiln" in runners:
        samples[REFERENCE].tensor_bytes, samples["kiln"].tensor_bytes = tensor_peaks_of(name)
    return samples
