"""Decides what to do with a call that no recording fits: observe it, or only run it."""

import collections
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_kiln._explain import calls
from torch_kiln._extension import core
from torch_kiln._replay.actions import Reason, RefusalError
from torch_kiln._replay.code import Names, cause_of_unseen_work
from torch_kiln._replay.kinds import Opaque
from torch_kiln._replay.lesson import FIRST_CHECK, Lesson, Recording, UnexplainedNumberError
from torch_kiln._replay.library import MAX_LESSONS, Library
from torch_kiln._replay.numbers import Number
from torch_kiln._replay.observation import Observation
from torch_kiln._replay.patience import REFUSAL, Patience
from torch_kiln._replay.trial import Trial
from torch_kiln._replay.walk import Role, Walk

_CHECK_GROWTH = 8


class ReplayWarning(UserWarning):
    """A function that was promised to be pure is not replayed."""


def _without_stand_ins(result: object) -> object:
    if not any(type(leaf) is Number for leaf in pytree.tree_leaves(result)):
        return result
    return pytree.tree_map(lambda leaf: leaf.value if type(leaf) is Number else leaf, result)


class Learner(Opaque):
    is_update = False

    def __init__(self, name: str, line: str, region: AbstractContextManager[None]) -> None:
        self._library = Library()
        self.recordings = self._library.recordings
        self._name = name
        self._line = line
        self._region = region
        self._lock = threading.Lock()
        self._names = Names()
        self._patience: dict[object, Patience] = collections.defaultdict(Patience)
        self._refusals: collections.Counter[Reason] = collections.Counter()
        self._warned: set[Reason] = set()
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
            reason = Reason("it is part of a backward pass, a full graph or another recording")
        elif patience.rest > 0 and due is None:
            patience.rest -= 1
            reason = patience.reason
        elif not self._lock.locked():
            with self._lock:
                return self._observe([function, args, kwargs], due, patience)
        else:
            reason = Reason("another thread was recording it")
        self._log(reason)
        with self._region:
            return function(*args, **kwargs)

    def replay_and_log(self, *roots: object) -> object:
        missed = []

        def fall_back(*args: Any) -> object:
            missed.append(True)
            return self(*args)

        result = core.replay(self.recordings, fall_back, *roots)
        if not missed:
            self.log_replay()
        return result

    def log_replay(self) -> None:
        calls.log(self._name, True, "", "")

    def _log(self, reason: Reason) -> None:
        calls.log(self._name, False, reason.cause, reason.line or self._line)

    def _warn(self, reason: Reason) -> None:
        if reason not in self._warned and len(self._warned) < MAX_LESSONS:
            self._warned.add(reason)
            line = reason.line or self._line
            text = f"kiln: {self._name} was not replayed, because {reason.cause}, at {line}"
            warnings.warn(text, ReplayWarning, stacklevel=1)

    def _prepare(self, roots: list[Any]) -> Observation | Reason:
        if not self.is_update:
            # A cast that autocast has kept would look like a constant.
            torch.clear_autocast_cache()
        try:
            walk = Walk(roots, self._names)
            return Observation(roots, walk, self._choose_moving(walk), self.is_update)
        except RefusalError as error:
            return error.reason
        except RecursionError:
            return Reason("its arguments or its state are nested too deeply")

    def _observe(self, roots: list[Any], due: Recording | None, patience: Patience) -> object:
        reason = Reason("it was compared with its recording") if due else self._why_none_fits(roots)
        observation = self._prepare(roots)
        if isinstance(observation, Reason):
            self._log(self._refuse(observation, due, patience))
            with self._region:
                return roots[0](*roots[1], **roots[2])
        try:
            result = self._run(observation)
            try:
                reason = self._learn(observation, result, due) or reason
                if patience.spend(1, reason):
                    self._warn(reason)
            except RefusalError as error:
                reason = self._refuse(error.reason, due, patience)
            self._log(reason)
            result = _without_stand_ins(result)
        finally:
            observation.close()
        return result

    def _run(self, observation: Observation) -> object:
        try:
            with self._region:
                return observation.run()
        except TypeError as error:
            # Code in C may take nothing but real numbers.
            if names := observation.names_of_stand_ins():
                self._fixed.update(dict.fromkeys(names, ""))
                error.add_note(
                    f"kiln: while this call was recorded, objects stood in for {', '.join(names)}."
                    " Later calls get the numbers themselves"
                )
            raise

    def _refuse(self, reason: Reason, due: Recording | None, patience: Patience) -> Reason:
        """Warns of what happens twice, since a first call often sets things up."""
        self._library.drop(due)
        patience.spend(REFUSAL, reason)
        if len(self._refusals) > MAX_LESSONS:
            self._refusals.clear()
        self._refusals[reason] += 1
        if self._refusals[reason] > 1:
            self._warn(reason)
        return reason

    def _why_none_fits(self, roots: list[Any]) -> Reason:
        if not self.recordings:
            return Reason("it was being recorded")
        counts = ((each.facts_that_hold(*roots), each) for each in self.recordings)
        held, nearest = max(counts, key=lambda pair: pair[0] / len(pair[1].names))
        if held == len(nearest.names):
            return Reason("a number, or the overlap of its tensors, has changed")
        name = nearest.names[held]
        return Reason(f"{name} has changed", self._fixed.get(name, ""))

    def _choose_moving(self, walk: Walk) -> list[int]:
        values = {walk.facts[index].name: walk.facts[index].value for index in walk.numbers}
        self._moving &= values.keys()
        self._moving.update(
            name for name, value in values.items() if self._last_values.get(name, value) != value
        )
        self._last_values = values

        def may_move(index: int) -> bool:
            fact = walk.facts[index]
            is_rate = walk.numbers[index] is Role.HYPERPARAMETER and isinstance(fact.value, float)
            is_moving = fact.name in self._moving and not self._names.tests_types
            return fact.name not in self._fixed and (is_rate or is_moving)

        return list(filter(may_move, walk.numbers))

    def _learn(
        self, observation: Observation, result: object, due: Recording | None
    ) -> Reason | None:
        """May return a better reason than the caller's for not having replayed this call."""
        if cause := cause_of_unseen_work(observation.code.entries):
            raise RefusalError(cause)
        has_new_code = self._names.learn(observation.code.entries)
        if has_new_code:
            # The walk did not know where that code looks.
            self._library.drop(due)
            observation.raise_refusals()
            return None
        trial = observation.conclude(result)
        return self._fix_state(observation.walk, trial) or self._add(trial, due)

    def _fix_state(self, walk: Walk, trial: Trial) -> Reason | None:
        """Only arguments and hyperparameters may move. Other numbers count by their values."""
        reason = None
        for source, line in trial.tape.uses.items():
            if walk.numbers.get(trial.sources[source]) is Role.STATE:
                name = trial.name_of_source(source)
                self._fixed[name] = line
                reason = Reason(f"{name} changes between calls, and is no argument", line)
                self._warn(reason)
        return reason

    def _add(self, trial: Trial, due: Recording | None) -> Reason | None:
        reads = trial.script.reads()
        alike = self._library.alike(trial)
        lesson = next((each for each in alike if each.trial.script.reads() == reads), None)
        if due is not None and (lesson is None or lesson.recording is not due):
            due.next_check += FIRST_CHECK
            due = None
        self._library.keep(lesson or Lesson(trial))
        if lesson is None:
            return self._describe_novelty(trial, alike)
        is_first = lesson.recording is None
        self._library.drop(lesson.recording)
        try:
            lesson.add(trial)
        except RefusalError as refusal:
            return self._blame(trial, refusal, due)
        if lesson.is_learned:
            recording = lesson.record()
            self.recordings.insert(0, recording)
            if due is not None:
                recording.replays, recording.next_check = due.replays, due.replays * _CHECK_GROWTH
            if is_first and self._library.has_room:
                self._patience.pop(core.ambient_state(), None)
        return None

    def _describe_novelty(self, trial: Trial, alike: list[Lesson]) -> Reason | None:
        for lesson in alike:
            for read, other in zip(trial.script.reads(), lesson.trial.script.reads(), strict=False):
                if read != other:
                    reason = Reason("a value that it reads on the host has changed", read[2])
                    self._warn(reason)
                    return reason
        for source, line in trial.tape.pins.items():
            return Reason(f"it depends on the very value of {trial.name_of_source(source)}", line)
        for name in self._moving & self._fixed.keys():
            return Reason(f"{name} changes between calls", self._fixed[name])
        return None

    def _blame(self, trial: Trial, refusal: RefusalError, due: Recording | None) -> Reason:
        cause, line = refusal.reason
        suspects = list(map(trial.name_of_source, trial.tape.suspects))
        if isinstance(refusal, UnexplainedNumberError) and suspects:
            self._fixed.update(dict.fromkeys(suspects, line))
            return Reason(f"it depends on the very value of {suspects[0]}", line)
        if due is not None and not self.is_update:
            raise RuntimeError(
                f"kiln: {self._name} is not pure: {cause}, at {line or self._line}. This call ran"
                f" as written, but the {due.replays:,} before it were replayed"
            )
        self._warn(refusal.reason)
        raise refusal
