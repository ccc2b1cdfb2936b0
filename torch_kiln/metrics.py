"""Counters and timings of what the device has done."""

from torch_kiln._extension import core

__all__ = [
    "clear_all",
    "counter_names",
    "counter_value",
    "metric_data",
    "metric_names",
    "metrics_report",
    "packed_weight_bytes",
    "short_metrics_report",
]

_HEADLINES = ("UncachedCompile", "CachedCompile", "KernelCompile", "CompileTime", "ExecuteTime")


def counter_names() -> list[str]:
    """Return the counters that have counted something."""
    return list(core.counters())


def counter_value(name: str) -> int | None:
    """Return a counter's value, or None if it has counted nothing."""
    return core.counters().get(name)


def metric_names() -> list[str]:
    """Return the timed metrics that have a sample."""
    return list(core.timings())


def metric_data(name: str) -> tuple[int, int, list[int]] | None:
    """Return a metric's count, its total, and its last 1,024 samples, or None. Times are in ns."""
    return core.timings().get(name)


def packed_weight_bytes() -> int:
    """Return the memory that packed copies of weights take now."""
    return core.packed_bytes()


def clear_all() -> None:
    """Reset every counter and metric."""
    core.clear_metrics()


def metrics_report() -> str:
    """Return every metric and counter, a line each."""
    return "".join(_report_lines().values())


def short_metrics_report() -> str:
    """Return the lines on compiling and running, and on the operators that forced a cut."""
    lines = _report_lines().items()
    return "".join(line for name, line in lines if name in _HEADLINES or name.startswith("aten::"))


def _report_lines() -> dict[str, str]:
    timings = {
        name: f"Metric: {name}: {count} samples, {total / 1e6:.3f} ms\n"
        for name, (count, total, _) in core.timings().items()
    }
    counters = {name: f"Counter: {name}: {n}\n" for name, n in core.counters().items()}
    held = core.packed_bytes()
    return timings | counters | ({"packed": f"Packed weights: {held} bytes\n"} if held else {})
