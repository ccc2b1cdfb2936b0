"""A time counts only if the result is eager's."""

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
