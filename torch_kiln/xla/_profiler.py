"""`debug.profiler`, over PyTorch's profiler. A profile is a trace in Chrome's JSON format."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wrapt
from torch._C._profiler import _ExperimentalConfig

from torch_kiln.xla import _replicas, _steps
from torch_kiln.xla._refusals import refuse

_Folder = str | os.PathLike[str]
_lock = threading.Lock()
_running: list[tuple[torch.profiler.profile, Path]] = []
_ports: set[int] = set()


class Trace(torch.profiler.record_function):
    def __init__(self, name: str, **kwargs: object) -> None:
        super().__init__(name, ", ".join(f"{key}={kwargs[key]}" for key in kwargs) or None)


class StepTrace(Trace):
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if kind is None:
                _steps.sync()
        finally:
            super().__exit__(kind, error, traceback)


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    @wrapt.decorator
    def traced(function: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        with Trace(scope):
            return function(*args, **kwargs)

    return traced


def start_trace(log_dir: _Folder) -> None:
    with _lock:
        if _running:
            raise RuntimeError("a profile is running already, and there can be only one")
        folder = Path(log_dir).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        profile = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            experimental_config=_ExperimentalConfig(profile_all_threads=True),
        )
        profile.start()
        _running.append((profile, folder))


def stop_trace() -> None:
    with _lock:
        if not _running:
            raise RuntimeError("no profile is running: call start_trace first")
        profile, folder = _running.pop()
        profile.stop()
        name = f"replica{_replicas.global_ordinal()}.{time.time_ns()}.pt.trace.json"
        profile.export_chrome_trace(str(folder / name))


def start_server(port: int, only_on_master: bool = True) -> object:
    """Opens no socket. It lets `trace` in this process name the port."""
    _ports.add(port)
    return object() if _replicas.is_master_ordinal() or not only_on_master else None


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if host not in ("localhost", "127.0.0.1", "[::1]") or port not in map(str, _ports):
        refuse(f"A trace of {address!r}", "profiles only the process that called start_server")


def trace(
    service_addr: str,
    logdir: _Folder,
    duration_ms: int = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: int = 120,
    interval_s: int = 5,
) -> None:
    _check_address(service_addr)
    _pause(delay_ms)
    start_trace(logdir)
    try:
        _pause(duration_ms)
    finally:
        stop_trace()


def _pause(milliseconds: int) -> None:
    """Ends early if the program does."""
    if threading.current_thread() is threading.main_thread():
        time.sleep(milliseconds / 1000)
    else:
        threading.main_thread().join(milliseconds / 1000)


def trace_detached(service_addr: str, *args: Any, **kwargs: Any) -> None:
    _check_address(service_addr)
    threading.Thread(target=trace, args=(service_addr, *args), kwargs=kwargs).start()
