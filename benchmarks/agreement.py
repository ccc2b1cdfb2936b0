"""A time counts only if the result is eager's."""

import math

import numpy as np


class DisagreementError(Exception):
    pass


def check_agreement(label: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """`tolerance` is a fraction of the largest magnitude in `expected`."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise DisagreementError(
            f"{label} gave {actual.dtype} of shape {actual.shape},"
            f" eager {expected.dtype} of shape {expected.shape}"
        )
    for name, result in (("eager", expected), (label, actual)):
        if not np.isfinite(result).all():
            raise DisagreementError(f"{name} gave NaN or infinity")
    difference = np.abs(actual - expected).max()
    allowed = tolerance * np.abs(expected).max()
    if difference > allowed:
        raise DisagreementError(
            f"{label} differs from eager by {difference:.3g}, and {allowed:.3g} is allowed"
        )


def check_cosines(
    label: str, actual: np.ndarray, expected: np.ndarray, tolerance: float
) -> list[float]:
    """Returns the cosine of each row to eager's, which must be within `tolerance` of 1."""
    check_agreement(label, actual, expected, math.inf)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    lengths = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    cosines = (actual * expected).sum(axis=1) / np.maximum(lengths, np.finfo(np.float64).tiny)
    if cosines.min() < 1 - tolerance:
        raise DisagreementError(
            f"{label} gave an embedding whose cosine to eager's is {cosines.min():.3f},"
            f" and at least {1 - tolerance:.3f} is needed"
        )
    return cosines.tolist()
