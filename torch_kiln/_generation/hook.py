"""Replaces transformers' loop for greedy search and sampling, for the models that opt in."""

import functools
import threading
import weakref
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin

from torch_kiln._generation import obstacles
from torch_kiln._generation.loop import Recordings, decode

# Kept outside the models, so that copies and pickles of them are unaffected.
_recordings: weakref.WeakKeyDictionary[nn.Module, Recordings] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def enlist(model: nn.Module) -> None:
    generators = [each for each in model.modules() if isinstance(each, GenerationMixin)]
    if not generators:
        raise TypeError(f"{type(model).__name__} has no generate() of transformers to replay")
    with _lock:
        _install()
        for each in generators:
            _recordings.setdefault(each, Recordings(f"{type(each).__name__}.generate"))


@functools.cache
def _install() -> None:
    """`generate()` looks for its loop in the model's class."""
    ordinary: Any = GenerationMixin._sample

    @functools.wraps(ordinary)
    def sample(model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        recordings = _recordings.get(model)
        if recordings is None or args:
            return ordinary(model, input_ids, *args, **kwargs)
        if cause := obstacles.of_call(model, input_ids, **kwargs):
            recordings.report(cause)
            return ordinary(model, input_ids, **kwargs)
        return decode(model, recordings, input_ids, **kwargs)

    GenerationMixin._sample = sample  # type: ignore[method-assign,assignment]
