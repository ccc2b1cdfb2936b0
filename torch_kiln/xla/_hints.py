"""Hints to XLA's compiler. Kiln needs none of them, and keeps only what a script can observe."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_kiln.xla import _functions

_PRECISIONS = ("default", "high", "highest")


@dataclass
class _Settings:
    is_eager: bool = False
    precision: str = "default"


_settings = _Settings()


def ignore(*args: object, **kwargs: object) -> None:
    pass


def eager_mode(enable: bool) -> None:
    _settings.is_eager = bool(enable)


def is_eager_mode() -> bool:
    return _settings.is_eager


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    earlier = is_eager_mode()
    eager_mode(enable)
    try:
        yield earlier
    finally:
        eager_mode(earlier)


def set_mat_mul_precision(precision: str) -> None:
    if precision not in _PRECISIONS:
        raise ValueError(f"expected one of {', '.join(_PRECISIONS)}, got {precision!r}")
    _settings.precision = precision


def get_mat_mul_precision() -> str:
    return _settings.precision


def alias_with_buffer_donor_config(should_alias: bool = True) -> contextlib.nullcontext[bool]:
    return contextlib.nullcontext(False)


def assume_pure(fn: Callable[..., Any], *, add_rng_seed_argument: bool = False) -> Any:
    @functools.wraps(fn, updated=())
    def seeded(*args: object, rng_seed: int | torch.Tensor, **kwargs: object) -> Any:
        with _functions.fork_rng():
            _functions.set_rng_state(int(rng_seed))
            return fn(*args, **kwargs)

    return seeded if add_rng_seed_argument else fn


class PureModule(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        # This name is in the keys of checkpoints.
        self._module = module

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self._module(*args, **kwargs)
