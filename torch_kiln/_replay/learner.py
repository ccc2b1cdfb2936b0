"""Decides what to do with a call that no recording fits: observe it, or only run it."""

import collections
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_kiln._explain import calls
from torch_kiln._extension import core
from torch_kiln._replay.actions import RefusalError
from torch_kiln._replay.code import Names
from torch_kiln._replay.lesson import FIRST_CHECK, Lesson, Recording, UnexplainedNumberError
from torch_kiln._replay.numbers import Number
from torch_kiln._replay.observation import Observation, Trial
from torch_kiln._replay.walk import Opaque, Role, Walk

MAX_LESSONS = 64
MAX_BYTES = 256 << 20
_CHECK_GROWTH = 8


class ReplayWarning(UserWarning):
    """A function that was promised to be pure is not replayed."""


class Recordings(list[Recording], Opaque):
    pass


@dataclass
class _Patience:
    """Observing costs many ordinary calls' time, so it rests for longer while it brings nothing."""

    LIMIT = 80
    REFUSAL = 16

    spent: int = 0
    rest: int = 0
    next_rest: int = 32
    reason: tuple[str, str] = ("", "")

    def spend(self, amount: int, reason: tuple[str, str]) -> bool:
        """Whether a rest begins."""
        self.spent += amount
        if self.spent < self.LIMIT:
            return False
        self.spent = self.LIMIT - 2 * self.REFUSAL
        self.rest, self.next_rest = self.next_rest, min(4 * self.next_rest, 8192)
        self.reason = reason
        return True


class Learner(Opaque):
    def __init__(self, name: str, line: str, region: AbstractContextManager[None]) -> None:
        self.recordings = Recordings()
        self._name = name
        self._line = line
        self._region = region
        self._lock = threading.Lock()
        self._names = Names()
        self._lessons: list[Lesson] = []  # the latest first
        self._patience: dict[object, _Patience] = collections.defaultdict(_Patience)
        self._refusals: collections.Counter[tuple[str, str]] = collections.Counter()
        # Of numbers, by the names of their places.
        self._last_values: dict[str, object] = {}
        self._moving: set[str] = set()
        self._fixed: dict[str, str] = {}  # they get no stand-in, because of this line

    def __call__(
        self, function: Callable[..., object], args: Any, kwargs: Any, due: Recording | None
    ) -> object:
        """`due` is a recording that fits, but has to be compared with a real call again."""
        patience = self._patience[core.ambient_state()]
        if not core.may_replay():
            reason = ("it is part of a backward pass, a full graph or another recording", "")
        elif patience.rest > 0 and due is None:
            patience.rest -= 1
            reason = patience.reason
        elif self._lock.acquire(blocking=False):
            try:
                return self._observe([function, args, kwargs], due, patience)
            finally:
                self._lock.release()
        else:
            reason = ("another thread was recording it", "")
        self._log(*reason)
        with self._region:
            return function(*args, **kwargs)

    def _log(self, cause: str, line: str) -> None:
        calls.log(self._name, False, cause, line or self._line)

    def _warn(self, cause: str, line: str) -> None:
        self._refusals[cause, line] = 2
        text = f"kiln: {self._name} was not replayed, because {cause}, at {line or self._line}"
        warnings.warn(text, ReplayWarning, stacklevel=5)

    def _warn_once(self, cause: str, line: str) -> None:
        if self._refusals[cause, line] < 2:
            self._warn(cause, line)

    def _observe(self, roots: list[Any], due: Recording | None, patience: _Patience) -> object:
        reason = ("it was checked against its recording", "") if due else self._why_none_fits(roots)
        log = core.CodeLog()
        observation = result = None
        try:
            with self._region:
                torch.clear_autocast_cache()
                try:
                    walk = Walk(roots, self._names)
                    observation = Observation(roots, walk, self._choose_moving(walk), log)
                except (RefusalError, RecursionError) as error:
                    refusal = (
                        error
                        if isinstance(error, RefusalError)
                        else RefusalError("its state is nested too deeply")
                    )
                result = observation.run() if observation else roots[0](*roots[1], **roots[2])
            try:
                if observation is None:
                    raise refusal
                reason = self._learn(observation, walk, result, log, due) or reason
                if patience.spend(1, reason):
                    self._warn_once(*reason)
            except RefusalError as error:
                reason = self._refuse(error, due, patience)
            self._log(*reason)
            if any(type(leaf) is Number for leaf in pytree.tree_leaves(result)):
                result = pytree.tree_map(
                    lambda leaf: leaf.value if type(leaf) is Number else leaf, result
                )
            return result
        finally:
            if observation:
                observation.close()

    def _refuse(
        self, refusal: RefusalError, due: Recording | None, patience: _Patience
    ) -> tuple[str, str]:
        """Warns of what happens twice, since a first call often sets things up."""
        reason = refusal.cause, refusal.line
        if due is not None:
            self._drop(due)
        patience.spend(patience.REFUSAL, reason)
        if len(self._refusals) > MAX_LESSONS:
            self._refusals.clear()
        self._refusals[reason] += 1
        if self._refusals[reason] == 2:
            self._warn(*reason)
        return reason

    def _why_none_fits(self, roots: list[Any]) -> tuple[str, str]:
        if not self.recordings:
            changed = ("it was being recorded", "")
            return changed
        held, nearest = max(
            ((each.facts_that_hold(*roots), each) for each in self.recordings),
            key=lambda pair: pair[0],
        )
        if held == len(nearest.names):
            return "a number, a value on the device or the overlap of tensors has changed", ""
        name = nearest.names[held]
        return f"{name} has changed", self._fixed.get(name, "")

    def _choose_moving(self, walk: Walk) -> list[int]:
        values = {walk.facts[index].name: walk.facts[index].value for index in walk.numbers}
        self._moving &= values.keys()
        self._moving.update(
            name for name, value in values.items() if self._last_values.get(name, value) != value
        )
        self._last_values = values
        return [
            index
            for index, role in walk.numbers.items()
            if (name := walk.facts[index].name) not in self._fixed
            and (
                name in self._moving
                or (role is Role.HYPERPARAMETER and isinstance(values[name], float))
            )
        ]

    def _learn(
        self,
        observation: Observation,
        walk: Walk,
        result: object,
        log: core.CodeLog,
        due: Recording | None,
    ) -> tuple[str, str] | None:
        """Returns a better reason than the caller's for not having replayed this call."""
        has_new_code = self._names.learn(log.entries)
        try:
            trial = observation.conclude(result)
        except RefusalError:
            if has_new_code and due is None:
                return None
            raise
        if has_new_code:
            # The walk did not know where that code looks.
            if due is not None:
                self._drop(due)
            return None
        return self._fix_state(walk, trial) or self._add(trial, due)

    def _fix_state(self, walk: Walk, trial: Trial) -> tuple[str, str] | None:
        """Only arguments and hyperparameters may move. Other numbers count by their values."""
        reason = None
        for source, line in trial.tape.uses.items():
            index = trial.sources[source]
            if walk.numbers.get(index) is Role.STATE:
                self._fixed[trial.names[index]] = line
                reason = f"{trial.names[index]} changes between calls, and is no argument", line
                self._warn_once(*reason)
        return reason

    def _add(self, trial: Trial, due: Recording | None) -> tuple[str, str] | None:
        reads = trial.script.reads()
        alike = [each for each in self._lessons if each.trial.signature == trial.signature]
        lesson = next((each for each in alike if each.trial.script.reads() == reads), None)
        if due is not None and (lesson is None or lesson.recording is not due):
            due.next_check += FIRST_CHECK
            due = None
        if lesson is None:
            self._remember(Lesson(trial))
            return self._describe_novelty(trial, alike)
        self._lessons.remove(lesson)
        self._remember(lesson)
        earlier = lesson.recording
        if earlier is not None:
            self._drop(earlier)
        try:
            lesson.add(trial)
        except RefusalError as refusal:
            return self._blame(trial, refusal, due)
        if lesson.is_learned:
            recording = lesson.record()
            self.recordings.insert(0, recording)
            if due is not None:
                recording.replays, recording.next_check = due.replays, due.replays * _CHECK_GROWTH
            if earlier is None and len(self._lessons) < MAX_LESSONS:
                self._patience.pop(trial.facts[0][-1], None)
        return None

    def _describe_novelty(self, trial: Trial, alike: list[Lesson]) -> tuple[str, str] | None:
        for lesson in alike:
            for read, other in zip(trial.script.reads(), lesson.trial.script.reads(), strict=False):
                if read != other:
                    reason = "a value that it reads on the host has changed", read[2]
                    self._warn_once(*reason)
                    return reason
        for source, line in trial.tape.pins.items():
            return f"it depends on the very value of {trial.names[trial.sources[source]]}", line
        for name in self._moving & self._fixed.keys():
            return f"{name} changes between calls", self._fixed[name]
        return None

    def _blame(self, trial: Trial, refusal: RefusalError, due: Recording | None) -> tuple[str, str]:
        suspects = [trial.names[trial.sources[each]] for each in trial.tape.suspects]
        if isinstance(refusal, UnexplainedNumberError) and suspects:
            self._fixed.update(dict.fromkeys(suspects, refusal.line))
            return f"it depends on the very value of {suspects[0]}", refusal.line
        if due is not None:
            raise RuntimeError(
                f"kiln: {self._name} is not pure: {refusal.cause}, at {refusal.line or self._line}."
                f" This call ran as written, but the {due.replays:,} before it were replayed"
            )
        self._warn_once(refusal.cause, refusal.line)
        raise refusal

    def _remember(self, lesson: Lesson) -> None:
        self._lessons.insert(0, lesson)
        while len(self._lessons) > MAX_LESSONS or (
            len(self._lessons) > 1
            and sum(each.trial.script.bytes for each in self._lessons) > MAX_BYTES
        ):
            # One that was never repeated goes first.
            unused = [each for each in self._lessons[MAX_LESSONS // 2 :] if each.recording is None]
            oldest = (unused or self._lessons)[-1]
            if oldest.recording is not None:
                self._drop(oldest.recording)
            self._lessons.remove(oldest)

    def _drop(self, recording: Recording) -> None:
        self.recordings[:] = (each for each in self.recordings if each is not recording)
        for lesson in self._lessons:
            if lesson.recording is recording:
                lesson.recording = None
