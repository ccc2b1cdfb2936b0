"""Runs random programs on the CPU and on the device, and prints the smallest that disagrees."""

import argparse
import os
import random
import warnings

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import torch_kiln
from tests.fuzz.instructions import INSTRUCTIONS
from tests.fuzz.machine import Bindings
from tests.fuzz.programs import check
from tests.fuzz.replayed import check_replayed
from tests.support import count, is_on_gpu

SIZES = (2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 1, 0, 48, 301)
COMMON = ("binary", "view", "write", "overlap", "reduce", "drop")

seeds = st.integers(0, 2**20)
sizes = st.tuples(*[st.sampled_from(SIZES)] * 3)
programs = st.lists(
    st.tuples(st.sampled_from([*INSTRUCTIONS, *COMMON]), seeds), min_size=3, max_size=14
)


def main():
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--no-shrink", action="store_true", help="stop at the first failure")
    parser.add_argument(
        "--replay-one-in",
        type=int,
        default=8,
        metavar="N",
        help="also replay so many programs, and run them at more sizes; default: %(default)s",
    )
    parser.add_argument("--no-guards", action="store_true", help="a GPU then replays with graphs")
    arguments = parser.parse_args()
    os.environ["KILN_VERIFY" if arguments.no_guards else "KILN_GUARDS"] = "1"
    device = torch_kiln.device()
    if is_on_gpu():
        # Or else any of a scatter's colliding stores may win.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch_kiln.runtime.initialize_cache(None)
    warnings.simplefilter("ignore")
    passed = 0

    @seed(arguments.seed)
    @settings(
        max_examples=arguments.programs,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        phases=[Phase.generate] if arguments.no_shrink else [Phase.generate, Phase.shrink],
    )
    @given(programs, sizes, sizes, seeds)
    def agrees(program, first_sizes, other_sizes, data):
        nonlocal passed
        check(program, Bindings(first_sizes, data), device)
        # The same plans with other scalars and offsets, the same graphs with other sizes, and a
        # program that differs in one instruction's choices.
        check(program, Bindings(first_sizes, data + 1), device)
        check(program, Bindings(other_sizes, data + 2), device)
        check([*program[:-1], (program[-1][0], data)], Bindings(first_sizes, data), device)
        if random.Random(data).randrange(arguments.replay_one_in) == 0:
            check_replayed(program, Bindings(first_sizes, data), device)
            # A plan template serves from a graph's third size on.
            for growth in (2, 3, 6):
                check(program, Bindings(tuple(size + growth for size in other_sizes), data), device)
        passed += 1

    agrees()
    print(
        f"{passed:,} programs agree with eager:"
        f" {count('KernelCompile'):,} kernels compiled, {count('KernelLaunch'):,} launched,"
        f" {count('RowLaneLaunch'):,} with a row in each lane,"
        f" {count('InlinedLaunch'):,} reading moved elements, {count('ScatterLaunch'):,} scatters,"
        f" {count('WinogradConvolution'):,} convolutions by Winograd's method,"
        f" {count('PackedWeight'):,} weights packed, {count('PackedWeightReuse'):,} read packed,"
        f" {count('PlanVerify'):,} plans verified, {count('PlanReuse'):,} reused,"
        f" {count('ReplayedCall'):,} calls replayed"
        + (f", {count('LaunchGraphRun'):,} as graphs" if is_on_gpu() else "")
    )


if __name__ == "__main__":
    main()
