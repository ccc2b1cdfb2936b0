"""Times indexing and stacking containers, beside a plain dict loop and two other packages."""

import argparse
import timeit
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import tensorcontainer
import tensordict
import torch
from tabulate import tabulate
from torch import Tensor

from torch_kiln import containers

BATCH = 32
STACKED = 8
LEAF_COUNTS = (16, 256)
MOST_OVER_DICT = 1.5
PACKAGES = {"kiln": containers, "tensordict": tensordict, "tensorcontainer": tensorcontainer}
INDICES = {"x[3]": 3, "x[4:20]": slice(4, 20), "x[tensor]": torch.arange(0, BATCH, 2)}

Runners = dict[str, Callable[[], Mapping[str, Tensor]]]


def cases(leaf_count: int) -> dict[str, Runners]:
    dicts = [
        {f"key{number}": torch.randn(BATCH, 8) for number in range(leaf_count)}
        for _ in range(STACKED)
    ]
    built = {
        name: [package.TensorDict(each, (BATCH,)) for each in dicts]
        for name, package in PACKAGES.items()
    }

    def indexing(index: object) -> Runners:
        return {
            "dict": lambda: {key: leaf[index] for key, leaf in dicts[0].items()},
            **{name: lambda x=parts[0]: x[index] for name, parts in built.items()},
        }

    stacking = {
        "dict": lambda: {key: torch.stack([each[key] for each in dicts]) for key in dicts[0]},
        **{name: lambda parts=parts: torch.stack(parts) for name, parts in built.items()},
    }
    return {name: indexing(index) for name, index in INDICES.items()} | {"stack": stacking}


def measure(runners: Runners, rounds: int, calls: int) -> dict[str, list[float]]:
    """Seconds for a call, in each round. Raises if a result is not the dict loop's."""
    for run in runners.values():
        torch.testing.assert_close(dict(run().items()), runners["dict"](), rtol=0, atol=0)
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            seconds[name].append(timeit.timeit(run, number=calls) / calls)
        runners = dict(reversed(runners.items()))
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench containers", description=__doc__)
    parser.add_argument("--rounds", type=int, default=51, help="default: %(default)s")
    rounds = parser.parse_args(argv).rounds
    if rounds < 1:
        parser.error("--rounds must be positive")

    rows = []
    for leaf_count in LEAF_COUNTS:
        for operation, runners in cases(leaf_count).items():
            seconds = measure(runners, rounds, calls=2048 // leaf_count)
            ratios = {
                name: median(a / b for a, b in zip(seconds[name], seconds["dict"], strict=True))
                for name in PACKAGES
            }
            is_met = ratios["kiln"] <= min(MOST_OVER_DICT, *ratios.values())
            baseline = f"{median(seconds['dict']) * 1e6:.1f} us"
            rows.append(
                [operation, leaf_count, baseline, *ratios.values(), "met" if is_met else "MISSED"]
            )
    print(tabulate(rows, ["operation", "leaves", "dict loop", *PACKAGES, "target"], floatfmt=".2f"))
    print(f"\nTimes over the dict loop's in the same round; median of {rounds} rounds.")
    print(f"The target is at most {MOST_OVER_DICT}, and no more than either other package.")


if __name__ == "__main__":
    main()
