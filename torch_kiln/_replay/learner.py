"""Decides what to do with a call that matches no recording: observe it, or only run it."""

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
from torch_kiln._replay.backoff import REFUSAL, Backoff
from torch_kiln._replay.code import Names, cause_of_unseen_work
from torch_kiln._replay.kinds import Opaque
from torch_kiln._replay.library import MAX_SPECIALIZATIONS, Library
from torch_kiln._replay.numbers import Number
from torch_kiln._replay.observation import Observation
from torch_kiln._replay.specialization import (
    FIRST_CHECK,
    Recording,
    Specialization,
    UnexplainedNumberError,
)
from torch_kiln._replay.trial import Trial
from torch_kiln._replay.walk import Role, Walk

_CHECK_GROWTH = 8


class ReplayWarning(UserWarning):
    """A function that was promised to be pure is not replayed."""


def _without_proxies(result: object) -> object:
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
        self._backoff: dict[object, Backoff] = collections.defaultdict(Backoff)
        self._refusals: collections.Counter[Reason] = collections.Counter()
        self._warned: set[Reason] = set()
        # Of numbers, by the names of their places.
        self._last_values: dict[str, object] = {}
        self._dynamic: set[str] = set()
        self._fixed: dict[str, str] = {}  # they get no proxy, because of this line

    def __call__(
        self, function: Callable[..., object], args: Any, kwargs: Any, due: Recording | None
    ) -> object:
        """`due` is a recording that matches, but is due to be compared with a real call."""
        backoff = self._backoff[core.ambient_state()]
        if not core.may_replay():
            reason = Reason("it is part of a backward pass, a full graph or another recording")
        elif backoff.pause > 0 and due is None:
            backoff.pause -= 1
            reason = backoff.reason
        elif not self._lock.locked():
            with self._lock:
                return self._observe([function, args, kwargs], due, backoff)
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
        if reason not in self._warned and len(self._warned) < MAX_SPECIALIZATIONS:
            self._warned.add(reason)
            line = reason.line or self._line
            text = f"kiln: {self._name} was not replayed, because {reason.cause}, at {line}"
            warnings.warn(text, ReplayWarning, stacklevel=1)

    def _prepare(self, roots: list[Any]) -> Observation | Reason:
        if not self.is_update:
            # A cast from autocast's cache would look like a constant.
            torch.clear_autocast_cache()
        try:
            walk = Walk(roots, self._names)
            return Observation(roots, walk, self._choose_dynamic(walk), self.is_update)
        except RefusalError as error:
            return error.reason
        except RecursionError:
            return Reason("its arguments or its state are nested too deeply")

    def _observe(self, roots: list[Any], due: Recording | None, backoff: Backoff) -> object:
        reason = Reason("it was compared with its recording") if due else self._why_none_fits(roots)
        observation = self._prepare(roots)
        if isinstance(observation, Reason):
            self._log(self._refuse(observation, due, backoff))
            with self._region:
                return roots[0](*roots[1], **roots[2])
        try:
            result = self._run(observation)
            try:
                reason = self._learn(observation, result, due) or reason
                if backoff.spend(1, reason):
                    self._warn(reason)
            except RefusalError as error:
                reason = self._refuse(error.reason, due, backoff)
            self._log(reason)
            result = _without_proxies(result)
        finally:
            observation.close()
        return result

    def _run(self, observation: Observation) -> object:
        try:
            with self._region:
                return observation.run()
        except TypeError as error:
            # C code may accept only actual numbers, and reject a proxy.
            if names := observation.names_of_proxies():
                self._fixed.update(dict.fromkeys(names, ""))
                error.add_note(
                    f"kiln: while this call was recorded, proxies replaced {', '.join(names)}."
                    " Later calls get the numbers themselves"
                )
            raise

    def _refuse(self, reason: Reason, due: Recording | None, backoff: Backoff) -> Reason:
        """Warns only the second time, since a first call often initializes state."""
        self._library.drop(due)
        backoff.spend(REFUSAL, reason)
        if len(self._refusals) > MAX_SPECIALIZATIONS:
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

    def _choose_dynamic(self, walk: Walk) -> list[int]:
        values = {walk.facts[index].name: walk.facts[index].value for index in walk.numbers}
        self._dynamic &= values.keys()
        self._dynamic.update(
            name for name, value in values.items() if self._last_values.get(name, value) != value
        )
        self._last_values = values

        def may_move(index: int) -> bool:
            fact = walk.facts[index]
            is_rate = walk.numbers[index] is Role.HYPERPARAMETER and isinstance(fact.value, float)
            is_dynamic = fact.name in self._dynamic and not self._names.tests_types
            return fact.name not in self._fixed and (is_rate or is_dynamic)

        return list(filter(may_move, walk.numbers))

    def _learn(
        self, observation: Observation, result: object, due: Recording | None
    ) -> Reason | None:
        """May return a better reason than the caller's for not having replayed this call."""
        if cause := cause_of_unseen_work(observation.code.entries):
            raise RefusalError(cause)
        has_new_code = self._names.learn(observation.code.entries)
        if has_new_code:
            # The walk did not know which names that code reads.
            self._library.drop(due)
            observation.raise_refusals()
            return None
        trial = observation.conclude(result)
        return self._fix_state(observation.walk, trial) or self._add(trial, due)

    def _fix_state(self, walk: Walk, trial: Trial) -> Reason | None:
        """Only arguments and hyperparameters may be dynamic. Others are specialized on."""
        reason = None
        for source, line in trial.tape.uses.items():
            if walk.numbers.get(trial.sources[source]) is Role.STATE:
                name = trial.name_of_source(source)
                self._fixed[name] = line
                reason = Reason(f"{name} changes between calls, and is not an argument", line)
                self._warn(reason)
        return reason

    def _add(self, trial: Trial, due: Recording | None) -> Reason | None:
        reads = trial.script.reads()
        alike = self._library.alike(trial)
        specialization = next((each for each in alike if each.trial.script.reads() == reads), None)
        if due is not None and (specialization is None or specialization.recording is not due):
            due.next_check += FIRST_CHECK
            due = None
        self._library.keep(specialization or Specialization(trial))
        if specialization is None:
            return self._describe_novelty(trial, alike)
        is_first = specialization.recording is None
        self._library.drop(specialization.recording)
        try:
            specialization.add(trial)
        except RefusalError as refusal:
            return self._blame(trial, refusal, due)
        if specialization.is_learned:
            recording = specialization.record()
            self.recordings.insert(0, recording)
            if due is not None:
                recording.replays, recording.next_check = due.replays, due.replays * _CHECK_GROWTH
            if is_first and self._library.has_room:
                self._backoff.pop(core.ambient_state(), None)
        return None

    def _describe_novelty(self, trial: Trial, alike: list[Specialization]) -> Reason | None:
        for specialization in alike:
            for read, other in zip(
                trial.script.reads(), specialization.trial.script.reads(), strict=False
            ):
                if read != other:
                    reason = Reason("a value that it reads on the host has changed", read[2])
                    self._warn(reason)
                    return reason
        for source, line in trial.tape.specialized.items():
            return Reason(f"it depends on the exact value of {trial.name_of_source(source)}", line)
        for name in self._dynamic & self._fixed.keys():
            return Reason(f"{name} changes between calls", self._fixed[name])
        return None

    def _blame(self, trial: Trial, refusal: RefusalError, due: Recording | None) -> Reason:
        cause, line = refusal.reason
        suspects = list(map(trial.name_of_source, trial.tape.suspects))
        if isinstance(refusal, UnexplainedNumberError) and suspects:
            self._fixed.update(dict.fromkeys(suspects, line))
            return Reason(f"it depends on the exact value of {suspects[0]}", line)
        if due is not None and not self.is_update:
            raise RuntimeError(
                f"kiln: {self._name} is not pure: {cause}, at {line or self._line}. This call ran"
                f" as written, but the {due.replays:,} before it were replayed"
            )
        self._warn(refusal.reason)
        raise refusal
