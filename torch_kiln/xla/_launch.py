"""Starts replicas as processes on this machine."""

import multiprocessing.util
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessContext, ProcessExitedException, start_processes

from torch_kiln.xla import _replicas, _steps, install

_Result = TypeVar("_Result")

has_started_replicas = False


def launch(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


def spawn(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    global has_started_replicas
    count = _processes_to_start(nprocs)
    if count == 1:
        fn(_replicas.local_ordinal(), *args)
        _steps.finish_closures()
        return None

    if start_method == "fork" and dist.is_initialized():
        raise RuntimeError(
            "forked replicas would inherit this process group: "
            "call init_process_group in the function that they run"
        )
    # multiprocessing removes its folder at exit, after it has joined the processes.
    file = Path(tempfile.mkdtemp(dir=multiprocessing.util.get_temp_dir()), "store")
    arguments = (count, str(file), _threads_of_each(count, start_method), fn, args)
    has_started_replicas = True
    try:
        context: ProcessContext | None = start_processes(
            _run_replica, arguments, count, join, daemon, start_method
        )
    except ProcessExitedException as error:
        if error.exit_code > 0:
            raise SystemExit(error.exit_code) from error
        raise
    return context


def _processes_to_start(nprocs: int | None) -> int:
    if nprocs is not None and (not isinstance(nprocs, int) or nprocs < 1):
        raise ValueError(f"nprocs must be None or at least 1, got {nprocs!r}")
    if dist.is_torchelastic_launched() or _replicas.world_size() > 1:
        if nprocs not in (None, 1, started := _replicas.local_process_count()):
            raise ValueError(f"nprocs is {nprocs}, but this is already one of {started} replicas")
        return 1
    if nprocs is not None:
        return nprocs
    text = os.environ.get("CPU_NUM_DEVICES") or "1"
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"CPU_NUM_DEVICES must be a whole number of at least 1, got {text!r}")
    return int(text)


def _threads_of_each(count: int, start_method: str) -> int:
    # A forked process would wait for ever for the OpenMP threads of its parent.
    if start_method == "fork":
        return 1
    threads = torch.get_num_threads()
    return threads if "OMP_NUM_THREADS" in os.environ else max(threads // count, 1)


def _run_replica(
    index: int, count: int, file: str, threads: int, fn: Callable[..., object], args: Sequence[Any]
) -> None:
    torch.set_num_threads(threads)
    install(force=True)
    _replicas.become_replica(index, count, file)
    fn(index, *args)
    # A forked process ends without running the handlers of atexit.
    _steps.wait_device_ops()
    _replicas.leave_group()


class MpSerialExecutor:
    """Runs functions one at a time, over the replicas that inherit it or get it as an argument."""

    def __init__(self) -> None:
        # Only this kind of lock can go to both forked and spawned processes.
        self._lock = multiprocessing.get_context("spawn").Lock()

    def run(self, fn: Callable[[], _Result]) -> _Result:
        with self._lock:
            return fn()


class MpModelWrapper:
    """A model that the replicas move to their devices one at a time."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._executor = model, MpSerialExecutor()

    def to(self, device: torch.device | str) -> torch.nn.Module:
        return self._executor.run(lambda: self._model.to(device))
