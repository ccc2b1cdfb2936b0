"""Rates, progress lines, summaries and reports."""

import multiprocessing
import time
import unittest
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch_kiln
from torch_kiln import metrics
from torch_kiln.xla import _replicas


class RateTracker:
    """Samples per second: since it was made, and smoothed over the calls of `rate`."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smoothing = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last_time = time.perf_counter()
        self._count = self._last_count = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._count += count

    def update(self, count: float) -> float:
        """`count` is the total so far."""
        self._count = count
        return self.rate()

    def rate(self) -> float:
        now = time.perf_counter()
        if self._count != self._last_count:
            latest = (self._count - self._last_count) / (now - self._last_time)
            earlier = latest if self._rate is None else self._rate
            self._rate = self._smoothing * earlier + (1 - self._smoothing) * latest
            self._last_time, self._last_count = now, self._count
        return self._rate or 0.0

    def global_rate(self) -> float:
        return self._count / (time.perf_counter() - self._start)


def master_print(*args: object, fd: Any = None, local: bool = False, flush: bool = False) -> None:
    if _replicas.is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def short_metrics_report(
    counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None
) -> str:
    if not (wanted := {*(counter_names or ()), *(metric_names or ())}):
        return metrics.short_metrics_report()
    return "".join(line for name, line in metrics._report_lines().items() if name in wanted)


def executed_fallback_ops() -> list[str]:
    """The operators that fell back to ATen."""
    names = (name for name in metrics.counter_names() if name.startswith("unfused::"))
    return [name.replace("unfused::", "aten::") for name in names]


def pending_work_as_text(tensors: object) -> str:
    """Runs all pending work, and lists each kernel or ATen fallback with its operators."""
    with torch_kiln.explain() as explanation:
        torch_kiln.wait_device_ops()
    records = explanation._read()
    boxes = (box for cut in records.cuts for box in records.drawings.get(cut.graph, ()))
    return "".join(
        f"%{index} = {box.name}({', '.join(f'%{each}' for each in box.inputs)})"
        f"  # {', '.join(box.operators)}\n"
        for index, box in enumerate(boxes)
    )


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def _print_update(kind: str, device: object, **fields: object) -> None:
    """Tools parse these lines, so the fields and their digits are PyTorch/XLA's."""
    formats = {"Loss": ".5f", "Rate": ".2f", "GlobalRate": ".2f", "Accuracy": ".2f"}
    fields = {"Device": f"{device}/{_replicas.global_ordinal()}", **fields, "Time": now()}
    known = {name: value for name, value in fields.items() if value is not None}
    words = (f"{name}={value:{formats.get(name, '')}}" for name, value in known.items())
    # One write, so that the replicas' lines do not mix.
    print(f"| {kind} {' '.join(words)}\n", end="", flush=True)


def print_training_update(
    device: object,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    _print_update(
        "Training", device, Epoch=epoch, Step=step, Loss=loss, Rate=rate, GlobalRate=global_rate
    )
    rates = {"examples/sec": rate, "average_examples/sec": global_rate}
    write_to_summary(summary_writer, dict_to_write=rates)


def print_test_update(
    device: object, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    _print_update("Test", device, Step=step, Epoch=epoch, Accuracy=accuracy)


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    from torch.utils.tensorboard.writer import SummaryWriter

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        counts = {name: metrics.counter_value(name) or 0 for name in metrics.counter_names()}
        scalars |= counts
        scalars["aten_ops_sum"] = sum(counts[each] for each in counts if each.startswith("aten::"))
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.flush()
        summary_writer.close()


def mp_test(func: Callable[..., object]) -> Callable[..., int | None]:
    """Runs a test in a forked process, and returns its exit status."""

    def run(*args: object, **kwargs: object) -> int | None:
        process = multiprocessing.get_context("fork").Process(None, func, None, args, kwargs)
        process.start()
        process.join()
        if process.exitcode != 0 and args and isinstance(args[0], unittest.TestCase):
            args[0].fail(f"the process of {func.__name__} ended with status {process.exitcode}")
        return process.exitcode

    return run
