"""A seeded slice of PyTorch's test databases, and every expected failure."""

import random

import pytest

from tests.conformance.__main__ import all_cases
from tests.conformance.case import known_failures

SLICE = 1500
SAMPLES = 4
CASES = all_cases()


@pytest.mark.parametrize("database", ["OpInfo", "ModuleInfo", "optimizers"])
def test_a_slice_agrees_with_eager(database, subtests):
    cases = [case for case in CASES if case.database == database and not case.known_failure]
    compared = 0
    for case in random.Random(0).sample(cases, min(SLICE, len(cases))):
        with subtests.test(str(case)):
            compared += case.run(SAMPLES)
    assert compared > min(SLICE, len(cases))


@pytest.mark.parametrize("case", [case for case in CASES if case.known_failure], ids=str)
def test_an_expected_failure_still_fails(case):
    with pytest.raises((AssertionError, RuntimeError)):
        case.run()


def test_every_expected_failure_names_a_case():
    assert {case.known_failure for case in CASES} - {None} == {why for _, why in known_failures()}
