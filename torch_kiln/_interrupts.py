"""Defers Ctrl-C until a function has finished. A second Ctrl-C takes effect immediately."""

import signal
import threading
import traceback
from dataclasses import dataclass
from types import CodeType, FrameType


@dataclass
class _Holder:
    code: CodeType
    is_interrupted: bool = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # The function may have raised, and then nobody has called release().
        is_inside = any(caller.f_code is self.code for caller, _ in traceback.walk_stack(frame))
        if self.is_interrupted or not is_inside:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt
        self.is_interrupted = True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def hold_inside(code: CodeType) -> None:
    """A program that has a handler of its own keeps it."""
    if _is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _Holder(code))


def release() -> None:
    holder = signal.getsignal(signal.SIGINT)
    if isinstance(holder, _Holder) and _is_main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if holder.is_interrupted:
            raise KeyboardInterrupt
