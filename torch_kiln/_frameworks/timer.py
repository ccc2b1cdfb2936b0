"""`torch.utils.benchmark.Timer` drops each result, so the device would skip it as dead code."""

import timeit
from typing import Any

import wrapt

from torch_kiln import metrics

_IMPORT = "from torch_kiln._C import end_timed_statement as _kiln_finish"


def time_the_work(module: Any) -> None:
    def measure(original: Any, own: Any, args: Any, kwargs: Any) -> Any:
        if type(own._timer) is timeit.Timer:
            own._timer = _FinishingTimer(own._timer, own._task_spec.stmt, own._task_spec.setup)
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(module, "Timer._timeit", measure)


class _FinishingTimer:
    """Runs all that the statement has recorded, after each repetition.

    That call would distort the time of a short statement for the CPU. So it is left out once a
    measurement, which is at first the warm-up, has not used the device.
    """

    def __init__(self, plain: Any, statement: str, setup: str) -> None:
        self._plain = plain
        self._finishing = timeit.Timer(
            f"{statement}\n_kiln_finish()",
            f"{setup}\n{_IMPORT}\n_kiln_finish()",
            plain.timer,
            plain.inner.__globals__,
        )
        self._uses_device = True

    def timeit(self, number: int) -> float:
        before = _activity()
        seconds: float = (self._finishing if self._uses_device else self._plain).timeit(number)
        # The autorange methods begin by timing no repetitions.
        if number > 0:
            self._uses_device = _activity() != before
        return seconds


def _activity() -> list[int | None]:
    return [metrics.counter_value(name) for name in ("RecordedOp", "ExecuteComputation")]
