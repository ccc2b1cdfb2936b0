"""Runs PyTorch's test databases against CPU eager, and prints the table for the docs."""

import argparse
import collections
import contextlib
import re
import sys

import torch
from tabulate import tabulate
from tqdm import tqdm

import torch_kiln
from tests.conformance import modules, operators, optimizers


def all_cases():
    return [*operators.cases(), *modules.cases(), *optimizers.cases()]


def rows_of(case):
    """The rows of the table that a case counts towards."""
    if case.database != "OpInfo":
        return [case.database]
    if case.check is operators.fused:
        return ["OpInfo, lowered operators ran fused, by dtype"]
    lowered = ["OpInfo, lowered operators, by dtype"] * operators.is_lowered(case.entry)
    return ["OpInfo, float32"] * (case.dtype == torch.float32) + lowered


def main():
    parser = argparse.ArgumentParser(prog="./dev conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of 'name check dtype'")
    pattern = re.compile(parser.parse_args().pattern)
    torch_kiln.device()
    torch_kiln.runtime.initialize_cache(None)

    compared, failed = collections.defaultdict(set), collections.defaultdict(set)
    samples = collections.Counter()
    surprises = 0
    for case in tqdm([case for case in all_cases() if pattern.search(str(case))], disable=None):
        try:
            number, error = case.run(), None
        except Exception as raised:
            number, error = 0, raised
            with contextlib.suppress(Exception):
                torch_kiln.sync(wait=True)
        if (error is None) != (case.known_failure is None):
            surprises += 1
            tqdm.write(f"{case}: {' '.join(repr(error).split())[:300] if error else 'now passes'}")
        for row in rows_of(case) if number or error else ():
            samples[row] += number
            compared[row].add((case.name, case.dtype))
            failed[row].update([(case.name, case.dtype)] if error else [])

    table = [
        (
            row,
            len(entries),
            len(entries - failed[row]),
            1 - len(failed[row]) / len(entries),
            samples[row],
        )
        for row, entries in sorted(compared.items())
    ]
    headers = ("Database", "Entries", "Pass", "Share", "Samples")
    print(tabulate(table, headers, tablefmt="pipe", floatfmt=".1%", intfmt=","))
    sys.exit(f"{surprises} results differ from expected_failures.txt" if surprises else 0)


if __name__ == "__main__":
    main()
