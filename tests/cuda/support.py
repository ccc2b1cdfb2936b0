"""What the emulated GPU has seen."""

import contextlib

import sitecustomize


def gpu_count(name):
    """Such as "waits", "pending", "launches", or an operator's name."""
    return sitecustomize.driver.stand_in_counter(name.encode())


@contextlib.contextmanager
def growing(**expected):
    before = {name: gpu_count(name) for name in expected}
    yield
    assert {name: gpu_count(name) - before[name] for name in expected} == expected
