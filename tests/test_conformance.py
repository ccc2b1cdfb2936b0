"""A seeded sample of PyTorch's test databases, and every case that has an entry in a table."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.conformance.case import read_table
from tests.conformance.compare import assert_no_worse, bounded_by

CASES = {"OpInfo": 2000, "ModuleInfo": 120, "optimizers": 16}
SAMPLES = 4


@functools.cache
def cases():
    """Importing the databases takes seconds, which other selections of tests need not wait for."""
    from tests.conformance.__main__ import all_cases

    return all_cases()


def compare_some(case):
    try:
        return case.run(SAMPLES)
    except Exception as error:
        error.add_note(f"in {case}")
        raise


@pytest.mark.parametrize("database", CASES)
def test_a_sample_agrees_with_eager(database):
    found = [case for case in cases() if case.database == database and not case.known_failure]
    chosen = random.Random(0).sample(found, CASES[database])
    # The databases inspect the whole call stack for each sample. Under pytest's it takes minutes.
    with ThreadPoolExecutor(1) as pool:
        assert sum(pool.map(compare_some, chosen)) > CASES[database]


def test_each_expected_failure_still_fails():
    failing = [case for case in cases() if case.known_failure]
    for case in failing:
        with pytest.raises((AssertionError, RuntimeError)):
            case.run()
    reasons = {reason for _, reason in read_table("expected_failures.txt")}
    assert {case.known_failure for case in failing} == reasons


def test_each_error_bound_holds_for_all_samples():
    bounded = [case for case in cases() if case.error_bound]
    assert all(case.run() > 0 for case in bounded)
    assert len({case.name for case in bounded}) == len(read_table("error_bounds.txt"))


def test_an_error_bound_does_not_depend_on_eagers_error():
    exact = torch.tensor([8.0, 1.0], dtype=torch.float64)
    near, far = (torch.tensor([8.0, 1 + 2.0**bits]) for bits in (-9, -7))
    with bounded_by(2**-11):
        assert_no_worse(near, exact.float(), exact)
        with pytest.raises(AssertionError):
            assert_no_worse(far, torch.tensor([8.0, 2.0]), exact)
