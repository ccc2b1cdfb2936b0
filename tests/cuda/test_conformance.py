import random
from concurrent.futures import ThreadPoolExecutor

from tests.conformance.operators import is_lowered
from tests.test_conformance import cases, compare_some

CASES = 150


def test_a_sample_of_the_lowered_operators_agrees_with_eager():
    of_operators = (case for case in cases() if case.database == "OpInfo")
    found = [case for case in of_operators if is_lowered(case.entry) and not case.known_failure]
    # The databases inspect the whole call stack for each sample.
    with ThreadPoolExecutor(1) as pool:
        assert sum(pool.map(compare_some, random.Random(0).sample(found, CASES))) > CASES
