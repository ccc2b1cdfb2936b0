"""A call that runs many times in a row, while nothing but the values of its tensors changes."""

from collections.abc import Callable
from typing import Generic, TypeVar

from torch_kiln._explain import calls
from torch_kiln._extension import core
from torch_kiln._replay.learner import Learner

_Result = TypeVar("_Result")


class Repeated(Generic[_Result]):
    """Checks the facts once: for a large model that takes as long as a small step does."""

    def __init__(self, learner: Learner, function: Callable[..., _Result], *args: object) -> None:
        self._learner = learner
        self._roots = function, args, dict[str, object]()
        self._repetition: core.Repetition | None = None

    def check_again(self) -> None:
        self._repetition = None

    def __call__(self) -> _Result:
        learner = self._learner
        result = self._repetition and self._repetition.run()
        if result is None:
            self._repetition, result = core.Repetition.begin(learner.recordings, *self._roots)
        if result is None:
            return learner.replay_and_log(*self._roots)  # type: ignore[return-value]
        if calls.logs:
            learner.log_replay()
        return result  # type: ignore[return-value]
