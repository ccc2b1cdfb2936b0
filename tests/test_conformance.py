"""A seeded slice of PyTorch's test databases, and every expected failure."""

import random

import pytest

from tests.conformance.__main__ import all_cases
from tests.conformance.case import known_failures

SLICES = {"OpInfo": 2000, "ModuleInfo": 120, "optimizers": 16}

SAMPLES = 4
CASES = all_cases()


@pytest.mark.parametrize("database", SLICES)
def test_a_slice_agrees_with_eager(database, subtests):
    cases = [case for case in CASES if case.database == database and not case.known_failure]
    compared = 0
    for case in random.Random(0).sample(cases, SLICES[database]):
        with subtests.test(str(case)):
            compared += case.run(SAMPLES)
    assert compared > SLICES[database]


@pytest.mark.parametrize("case", [case for case in CASES if case.must_fail], ids=str)
def test_an_expected_failure_still_fails(case):
    with pytest.raises((AssertionError, RuntimeError)):
        case.run()


def test_every_expected_failure_names_a_case():
    assert {case.known_failure for case in CASES} - {None} == {why for _, why in known_failures()}
