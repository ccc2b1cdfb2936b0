"""Times the fuzzer's programs at large sizes beside eager, and shows those that lose.

With one thread (OMP_NUM_THREADS=1) the times are the CPU's, which other work disturbs less.
"""

import argparse
import math
import random
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import torch_kiln
from benchmarks.agreement import DisagreementError, check_agreement
from benchmarks.arguments import positive
from benchmarks.report import format_duration, format_table
from tests.fuzz.host import HOST
from tests.fuzz.instructions import INSTRUCTIONS
from tests.fuzz.machine import Bindings, Machine
from tests.fuzz.programs import issue

Program = list[tuple[str, int]]

SHAPES = (
    *((2**20,), (1000, 1000), (125_000, 8), (8, 125_000), (20_000, 50)),
    *((600, 600, 3), (3, 600, 600), (600, 3, 600), (64, 128, 128)),
)
# Of a matmul's columns, and of the indices into a dimension.
SIZES = (3, 8, 16)
LAYERS_GROWTH = 4
MOST_ELEMENTS = 2**23
# These do no work of their own, or time the cuts and the copies.
UNTIMED = {"create", "drop", "cut", "reuse_weight", *(each.__name__ for each in HOST)}
KINDS = [name for name in INSTRUCTIONS if name not in UNTIMED]
# These work on earlier results, and so make the programs that fuse.
CHAINED = ("binary", "view", "reduce", "smooth")
SAMPLES = 3
# A shorter program is mostly Python.
LEAST_SECONDS = 3e-4
# Over this, a loss may be noise.
LOSING = 0.9
# The fuzzer's results are exact only at its own sizes.
TOLERANCE = 0.05
# Inputs are near 1, so a result this small is the rounding error of an exact zero.
NOISE = 2**-23


def clock() -> float:
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


class LargeMachine(Machine):
    """It draws large tensors, and keeps only the results that no instruction consumed."""

    most_elements = math.inf

    def __init__(self, device: torch.device | str, seed: int) -> None:
        super().__init__(device, Bindings(SIZES, seed))
        self.shape = random.Random(seed).choice(SHAPES)
        self.taken: list[Tensor] = []
        self.drawing_seconds = 0.0
        self.is_drawing = False

    def draw(self, make: Callable[..., Tensor], shape: Sequence[int], *rest: object) -> Tensor:
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError("too large")
        start, self.is_drawing = clock(), True
        try:
            return make(shape, *rest)
        finally:
            self.drawing_seconds += clock() - start
            self.is_drawing = False

    def new(self, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
        return self.draw(super().new, self.shape if shape is None else shape, dtype)

    def numbers(
        self, shape: Sequence[int], least: int, most: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        return self.draw(super().numbers, shape, least, most, dtype)

    def indices(self, shape: Sequence[int], limit: int) -> Tensor:
        return self.draw(super().indices, shape, limit)

    def size(self, most: int, least: int = 1) -> int:
        return LAYERS_GROWTH * self.structure.randint(least, most)

    def recent(self, pool: list[Tensor]) -> Tensor:
        self.taken.append(super().recent(pool))
        return self.taken[-1]

    def results(self) -> list[Tensor]:
        return [*self.exact, *self.close, *self.read, *self.checked]

    def run(self, program: Program) -> bool:
        """False if an instruction was refused."""
        used = set()
        for instruction in program:
            before = {*map(id, self.results())}
            if issue([instruction], self):
                return False
            taken = {*map(id, self.taken)}
            # An instruction without a new result wrote to what it took.
            is_write = {*map(id, self.results())} <= before | taken
            used = used - taken if is_write else used | taken
            self.taken.clear()
        for pool in (self.exact, self.close):
            pool[:] = [each for each in pool if id(each) not in used]
        torch_kiln.sync()
        return True


@dataclass(frozen=True)
class Timing:
    seed: int
    program: Program
    eager_seconds: float
    speedup: float

    @property
    def kinds(self) -> list[str]:
        return [name for name, _ in self.program]


def draw_program(seed: int, kinds: Sequence[str]) -> Program:
    chance = random.Random(f"program {seed}")
    pool = [*kinds, *[name for name in CHAINED if name in kinds] * 3]
    return [(chance.choice(pool), chance.randrange(2**20)) for _ in range(chance.randint(1, 3))]


def check_results(seed: int, actual: LargeMachine, expected: LargeMachine) -> None:
    for pair in zip(actual.results(), expected.results(), strict=True):
        if pair[1].numel() > 0:
            arrays = [each.cpu().double().nan_to_num(0, 0, 0).numpy() for each in pair]
            if max(abs(each).max() for each in arrays) > NOISE:
                check_agreement(f"program {seed}", *arrays, TOLERANCE)


def time_program(seed: int, program: Program) -> Timing | None:
    """None if it is refused, or too short."""
    devices = "cpu", torch_kiln.device()

    def seconds(device: torch.device | str) -> float:
        machine, start = LargeMachine(device, seed), clock()
        machine.run(program)
        return clock() - start - machine.drawing_seconds

    expected, actual = (LargeMachine(device, seed) for device in devices)
    if not expected.run(program):
        return None
    if not actual.run(program):
        raise DisagreementError(f"program {seed} was refused on the device alone")
    check_results(seed, actual, expected)
    del actual, expected
    samples = [[*map(seconds, devices)] for _ in range(SAMPLES)]
    eager, kiln = map(min, zip(*samples, strict=True))
    return Timing(seed, program, eager, eager / kiln) if eager > LEAST_SECONDS else None


def shrink(timing: Timing) -> Timing:
    """Removes instructions while the program is still slower than eager."""
    for position in range(len(timing.program)):
        shorter = timing.program[:position] + timing.program[position + 1 :]
        other = time_program(timing.seed, shorter) if shorter else None
        if other and other.speedup < LOSING:
            return shrink(other)
    return timing


class Listing(TorchDispatchMode):
    """Logs a machine's calls, except views and the creation of its inputs."""

    def __init__(self, machine: LargeMachine) -> None:
        super().__init__()
        self.machine = machine
        self.lines: list[str] = []

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        def describe(x: Tensor) -> str:
            strides = "" if x.is_contiguous() else f" by {[*x.stride()]}"
            return f"{x.dtype}{[*x.shape]}{strides}"

        if not func.is_view and not self.machine.is_drawing:
            arguments = tree_map_only(Tensor, describe, [*args, *(kwargs or {}).values()])
            text = str(arguments)[1:-1].replace("'", "").replace("torch.", "")
            self.lines.append(f"{func.overloadpacket.__name__}({text})")
        return func(*args, **(kwargs or {}))


def format_loss(timing: Timing) -> str:
    machine = LargeMachine("cpu", timing.seed)
    with Listing(machine) as listing:
        machine.run(timing.program)
    title = (
        f"Program {timing.seed} ({', '.join(timing.kinds)}) has {timing.speedup:.2f}x of the speed"
        f" of eager, which takes {format_duration(timing.eager_seconds)}:"
    )
    return "\n    ".join([title, *listing.lines])


def format_kinds(timings: Sequence[Timing], losses: Sequence[Timing]) -> str:
    def row(title: str, kinds: Sequence[str]) -> list[str]:
        def with_any(among: Sequence[Timing]) -> list[float]:
            return [each.speedup for each in among if {*each.kinds} & {*kinds}]

        speedups = with_any(timings)
        figures = (f"{summary(speedups):.2f}x" for summary in (geometric_mean, min))
        return [title, str(len(speedups)), *figures, str(len(with_any(losses)))]

    seen = [kind for kind in KINDS if any(kind in each.kinds for each in timings)]
    headers = ("instruction", "programs", "geometric mean", "lowest", "in shrunk losses")
    return format_table([*(row(kind, [kind]) for kind in seen), row("any", seen)], headers)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench programs", description=__doc__)
    parser.add_argument("--programs", type=positive, default=300, help="(default: %(default)s)")
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help="the first program's number; with `--programs 1`, that one alone (default: 0)",
    )
    parser.add_argument(
        "--instructions",
        nargs="+",
        choices=KINDS,
        default=KINDS,
        metavar="NAME",
        help="any of %(choices)s (default: all)",
    )
    arguments = parser.parse_args(argv)

    timings, losses, failures = [], [], []
    seeds = range(arguments.seed, arguments.seed + arguments.programs)
    with warnings.catch_warnings(action="ignore"):
        for seed in tqdm(seeds, leave=False, disable=None):
            try:
                if timing := time_program(seed, draw_program(seed, arguments.instructions)):
                    timings.append(timing)
                    losses += [shrink(timing)] if timing.speedup < LOSING else []
            except DisagreementError as error:
                failures.append(str(error))
        losses.sort(key=lambda each: each.speedup)
        if timings:
            print(*map(format_loss, losses), format_kinds(timings, losses), sep="\n\n", end="\n\n")
    print(
        f"{len(timings)} of {len(seeds)} programs were valid and long enough to time, and"
        f" {len(losses)} have under {LOSING}x of eager's speed"
    )
    if failures:
        sys.exit("\n".join(failures))
