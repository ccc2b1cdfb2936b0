"""Times whole steps. Each runner has a process of its own, with empty caches."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

import torch_kiln
from benchmarks.agreement import DisagreementError, check_agreement
from benchmarks.measure import orders
from benchmarks.runners import REFERENCE, Runner, kiln_replay
from benchmarks.steps import Step, gpt2_training
from benchmarks.worker import silence_libraries
from benchmarks.workloads import COLD_STEPS, WORKLOADS

# Untimed, after the cold start: replays learn, and CUDA graphs are captured.
WARM_STEPS = 8
CACHES = ("KILN_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

EAGER = Runner(device=partial(torch.device, "cuda"), optimizer_options={"fused": True})
KILN = Runner(device=partial(torch_kiln.device, target="cuda"))
INDUCTORS = {
    "inductor": replace(EAGER, compile=torch.compile),
    "inductor-graphs": replace(EAGER, compile=partial(torch.compile, mode="reduce-overhead")),
}
OWN = {
    "kiln": KILN,
    "kiln-replay": replace(KILN, compile_step=kiln_replay),
    "kiln-backend": replace(EAGER, compile=partial(torch.compile, backend="kiln")),
}
RUNNERS = {REFERENCE: EAGER, **INDUCTORS, **OWN}


@dataclass(frozen=True)
class Workload:
    make_step: Callable[[Runner], Step]
    steps_per_round: int
    without: tuple[str, ...] = ()


GPU_WORKLOADS = {
    "gpt2": Workload(partial(gpt2_training, batch=32), 5),
    "bert-shapes": Workload(WORKLOADS["bert-shapes"].make_step, 30, ("kiln-replay",)),
    "llama-static": Workload(WORKLOADS["llama-static"].make_step, 20),
    "mlp-small": Workload(WORKLOADS["mlp-small"].make_step, 50),
    "policy": Workload(WORKLOADS["policy"].make_step, 50),
    # AOTAutograd cannot differentiate twice.
    "pinn": Workload(WORKLOADS["pinn"].make_step, 50, (*INDUCTORS, "kiln-backend")),
}


@dataclass(frozen=True)
class Turn:
    seconds: float
    last_result: np.ndarray
    graph_runs: int


@dataclass
class Timings:
    cold_seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)  # by round
    graph_runs: int = 0
    failure: str = ""


def speedup(own: Timings, peer: Timings) -> float:
    pairs = zip(own.step_seconds, peer.step_seconds, strict=True)
    return statistics.median(theirs / mine for mine, theirs in pairs)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Worker:
    def __init__(self, workload: str, runner: str) -> None:
        self._cache = tempfile.TemporaryDirectory(prefix="kiln-gpu-", ignore_cleanup_errors=True)
        self._process = new_process()
        self.ready = self._process.submit(_set_up, workload, runner, self._cache.name)

    def start_turn(self, steps: int) -> Future[Turn]:
        return self._process.submit(_take_turn, steps)

    def stop(self) -> None:
        """Also in the middle of a compile."""
        for process in list((self._process._processes or {}).values()):
            process.kill()
        self._process.shutdown(cancel_futures=True)
        self._cache.cleanup()


Started = dict[str, tuple[Worker, Future[Turn]]]


def start_inductors(workload: str, runners: Sequence[str]) -> Started:
    """These take so long to compile that all do it at once, before anything is timed."""
    chosen = [each for each in runners if each in INDUCTORS]
    workers = {
        each: Worker(workload, each)
        for each in chosen
        if each not in GPU_WORKLOADS[workload].without
    }
    return {each: (worker, worker.start_turn(COLD_STEPS)) for each, worker in workers.items()}


def measure(name: str, runners: Sequence[str], rounds: int, started: Started) -> dict[str, Timings]:
    """A runner that raises, or differs from eager, gets a failure and drops out."""
    workload = GPU_WORKLOADS[name]
    chosen = [each for each in runners if each not in workload.without]
    timings = {each: Timings() for each in chosen}
    workers = {each: started[each][0] if each in started else Worker(name, each) for each in chosen}

    def take_turns(order: Sequence[str], take: Callable[[str], Turn]) -> dict[str, Turn]:
        turns = {}
        for runner in (each for each in order if not timings[each].failure):
            try:
                turns[runner] = take(runner)
            except Exception as error:
                timings[runner].failure = str(error) or type(error).__name__
        if REFERENCE not in turns:
            raise RuntimeError(f"eager cannot run {name}: {timings[REFERENCE].failure}")
        for runner, turn in turns.items():
            try:
                expected = turns[REFERENCE].last_result
                check_agreement(runner, turn.last_result, expected, WORKLOADS[name].tolerance)
            except DisagreementError as error:
                timings[runner].failure = str(error)
        return turns

    def steps(count: int) -> Callable[[str], Turn]:
        return lambda runner: workers[runner].start_turn(count).result()

    def start(runner: str) -> Turn:
        workers[runner].ready.result(timeout=0 if runner in started else None)
        return (
            started[runner][1].result(timeout=0) if runner in started else steps(COLD_STEPS)(runner)
        )

    try:
        for runner in workers.keys() - started.keys():
            workers[runner].ready.exception()
        for runner, turn in take_turns(chosen, start).items():
            timings[runner].cold_seconds = turn.seconds
        take_turns(chosen, steps(WARM_STEPS))
        for order in orders(name, chosen, rounds):
            for runner, turn in take_turns(order, steps(workload.steps_per_round)).items():
                timings[runner].step_seconds.append(turn.seconds / workload.steps_per_round)
                timings[runner].graph_runs = turn.graph_runs
    finally:
        for worker in workers.values():
            worker.stop()
    return timings


# All below runs in the worker.
_step: Step


def _set_up(workload: str, runner: str, cache: str) -> None:
    os.environ.update({variable: f"{cache}/{variable}" for variable in CACHES})
    silence_libraries()
    global _step
    torch.manual_seed(0)
    _step = GPU_WORKLOADS[workload].make_step(RUNNERS[runner])
    torch.cuda.synchronize()


def _take_turn(steps: int) -> Turn:
    """Only the last step's result is read, so the host may run ahead of the GPU."""
    start = time.perf_counter()
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        try:
            result = _step()
        except Exception as error:
            # Dynamo's errors cannot be sent to another process.
            raise RuntimeError(f"{type(error).__name__}: {error}") from None
        if result.device.type == "kiln":
            torch_kiln.sync()
    last_result = result.cpu().numpy()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return Turn(seconds, last_result, torch_kiln.metrics.counter_value("LaunchGraphRun") or 0)
