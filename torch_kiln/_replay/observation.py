"""Observes one ordinary call in enough detail to repeat it without its Python."""

import gc
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import _get_current_function_mode
from torch.utils import _pytree as pytree

from torch_kiln._extension import core
from torch_kiln._replay import collector, host, mathematics, optimizers
from torch_kiln._replay.actions import Act, Action, RefusalError
from torch_kiln._replay.code import is_all_fixed
from torch_kiln._replay.effects import Effects
from torch_kiln._replay.facts import Access, Test
from torch_kiln._replay.numbers import Number, Tape
from torch_kiln._replay.places import Places
from torch_kiln._replay.trial import Trial
from torch_kiln._replay.walk import Role, Walk
from torch_kiln._replay.watcher import Watcher


class _ThreadState(threading.local):
    observation: "Observation | None" = None


thread = _ThreadState()


class Observation:
    def __init__(self, roots: list[Any], walk: Walk, dynamic: list[int], is_update: bool) -> None:
        """`dynamic` has the facts of the numbers that get proxies.

        An update is an optimizer's step outside a pure function. Its replays join the pending
        trace.
        """
        self.walk = walk
        self.code = core.CodeLog()
        self._roots = roots
        self._is_update = is_update
        self._tape = Tape()
        self._places = Places(walk, roots)
        for index in filter(self._places.can_write, dynamic):
            self._places.proxies[index] = self._tape.add_source(walk.facts[index].value)
        self._sources = [*self._places.proxies, *walk.counters]
        counters = (walk.facts[index].value for index in walk.counters)
        self._stored_counts = {id(each): self._tape.add_source(each.item()) for each in counters}
        hosts = {id(walk.facts[index].value) for index in walk.contents}
        self._watcher = Watcher(hosts, dict(self._stored_counts))
        self._observer = core.Observer([walk.facts[each].value for each in walk.tensors], is_update)
        self._effects = Effects(walk, self._places, self._observer, self._watcher)
        self._random_states = host.random_states()
        self._ambient_state = core.ambient_state()
        self._tracks_gradients = torch.is_grad_enabled()
        self._refusal: RefusalError | None = None
        self._segment_count = 0
        self._installed: dict[int, Any] = {}

    def run(self) -> object:
        self._installed = self._places.proxies | self._proxies_for_math()
        try:
            collector.hold(self)
            self._places.install(self._installed)
            function, args, kwargs = self._roots
            with self._watcher:
                self._listen(True)
                return function(*args, **kwargs)
        finally:
            self._withdraw()

    def _withdraw(self) -> None:
        """Idempotent, since Ctrl-C may have interrupted an earlier call."""
        self._listen(False)
        if _get_current_function_mode() is self._watcher:
            self._watcher.__exit__(None, None, None)
        self._places.restore(self._installed)
        collector.release(self)

    def _proxies_for_math(self) -> dict[int, Any]:
        roles, facts = self.walk.numbers, self.walk.facts
        if not any(roles[index] is Role.ARGUMENT for index in self._places.proxies):
            return {}
        # Only in globals and closures, where code only calls them.
        return {
            index: proxy
            for index, fact in enumerate(facts)
            if (fact.access is Access.CELL or facts[fact.parent].access is Access.GIVEN)
            and fact.access in (Access.CELL, Access.ITEM)
            and self._places.can_write(index)
            and (proxy := mathematics.proxy_for(fact.value))
        }

    def names_of_proxies(self) -> list[str]:
        """Every hyperparameter has one, and PyTorch's code is known to take those."""
        roles, facts = self.walk.numbers, self.walk.facts
        indices = self._places.proxies
        return [facts[each].name for each in indices if roles[each] is not Role.HYPERPARAMETER]

    def close(self) -> None:
        self._withdraw()
        for holder in (
            self._installed,
            self._places.proxies,
            self._places.held,
            self.walk.facts,
            self._stored_counts,
            self._watcher.counts,
        ):
            holder.clear()
        self._tape.close()

    def _listen(self, is_on: bool) -> None:
        thread.observation = self if is_on else None
        self._watcher.is_paused = not is_on
        self._observer.listen(is_on)
        (self.code.begin if is_on else self.code.end)()

    def step(self, optimizer: Optimizer, step: Callable[[Optimizer], object]) -> object:
        """Replaces an optimizer's step that has no arguments."""
        if optimizers.is_followed(optimizer):
            self._observer.begin_update()
            result = step(optimizer)
            self._end_segment()
            return result
        self._listen(False)
        try:
            return self._leave_gap(optimizer, step)
        finally:
            self._listen(True)

    def _leave_gap(self, optimizer: Optimizer, step: Callable[[Optimizer], object]) -> object:
        """A replay calls the step too, between two segments."""
        self._end_segment()
        self._observer.note_gap()
        try:
            self._effects.note_assignments()
            if (index := self.walk.index_of.get(id(optimizer))) is None:
                raise RefusalError("it steps an optimizer that Kiln cannot find", core.user_line())
            self._effects.add(Act.STEP, index, self._effects.constant(step))
        except RefusalError as refusal:
            self._refusal = self._refusal or refusal

        places = self._places
        hyperparameters = [
            each for each, role in self.walk.numbers.items() if role is Role.HYPERPARAMETER
        ]
        taken = {
            index: places.held[index]
            for index in hyperparameters
            if type(places.held[index]) is Number
        }
        places.restore(taken)
        drawn = core.default_generator().get_offset()
        result = step(optimizer)
        if result is not None or drawn != core.default_generator().get_offset():
            cause = "an optimizer returns a result, or draws random numbers"
            self._refusal = self._refusal or RefusalError(cause, core.user_line())
        places.install({index: each for index, each in taken.items() if places.is_untouched(index)})
        # What the step has changed, it changes in a replay too.
        gradients = (
            index for index, fact in enumerate(self.walk.facts) if fact.access is Access.GRADIENT
        )
        for index in (*hyperparameters, *gradients):
            places.held[index] = places.read(index)
        return result

    def _end_segment(self) -> None:
        count = self._observer.end_segment()
        for segment in range(self._segment_count, count):
            self._effects.add(Act.SPLICE if self._is_update else Act.RUN, segment)
        self._segment_count = count
        for index in self.walk.counters:
            key = id(self.walk.facts[index].value)
            if (now := self._watcher.counts[key]) is not self._stored_counts[key]:
                self._stored_counts[key] = now
                self._effects.add(Act.COUNT, index, self._effects.refer_to(now, "a count"))

    def raise_refusals(self) -> None:
        if reason := self._observer.refusal():
            raise RefusalError(*reason)
        if refusal := self._watcher.refusal or self._refusal:
            raise refusal
        # Such code may not be pure.
        if self._is_update and not is_all_fixed(self.code.entries):
            raise RefusalError("it runs code that is not PyTorch's")

    def _check_state(self, used: set[int]) -> None:
        """A number that only feeds itself, such as a call counter, can be ignored."""
        facts = self.walk.facts
        for index in self._effects.tallies:
            if (line := self._tape.uses.get(self._sources.index(index))) is not None:
                raise RefusalError(f"it changes {facts[index].name}, and depends on it", line)
        for index in used:
            if self._tracks_gradients and not facts[index].value.is_leaf:
                raise RefusalError(f"{facts[index].name} awaits a backward pass")
        if core.ambient_state() != self._ambient_state:
            raise RefusalError("it leaves grad mode, autocast or a similar setting changed")
        if host.random_states() != self._random_states:
            raise RefusalError("it draws random numbers on the CPU")

    def _check_leaks(self) -> None:
        self._watcher.forget_passes()
        if self._observer.find_leak() is not None:
            torch.clear_autocast_cache()
            gc.collect()
        if (line := self._observer.find_leak()) is not None:
            raise RefusalError("it keeps a tensor that it has made, and does not return it", line)

    def conclude(self, result: object) -> Trial:
        walk, effects = self.walk, self._effects
        self.raise_refusals()
        self._end_segment()
        results, structure = pytree.tree_flatten(result, lambda each: id(each) in walk.index_of)
        leaves = [effects.refer_to(each, "its result") for each in results]
        # A cycle in pytree refers to this list, and to the walk.
        results.clear()
        effects.note_assignments()
        effects.note_changed_tensors()
        used = {walk.tensors[each] for each in self._observer.used_tensors()}
        self._check_state(used)
        facts = walk.facts + host.facts_of_contents(walk, self._watcher, self._observer)
        if self._watcher.has_seen_offsets:
            facts += host.facts_of_offsets(walk)
        self._check_leaks()
        script = self._observer.finish()
        self.raise_refusals()
        if script is None or not (script.segment_count or used):
            raise RefusalError("it does nothing on the device")

        for index in self._places.proxies:
            facts[index].test, facts[index].expected = Test.TYPE, type(facts[index].value)
        # Up to the last host read, a replay can still be abandoned.
        reads = script.reads()
        if self._is_update and reads:
            raise RefusalError("it reads a value on the host", reads[0][2])
        effects.release_gradients(
            used, effects.actions.index(Action(Act.RUN, reads[-1][0])) + 1 if reads else 0
        )
        if self._is_update:
            effects.add(Act.END_UPDATE, 0)
        return Trial(
            script,
            [fact.row() for fact in facts],
            [fact.name for fact in facts],
            walk.tensors,
            self._sources,
            self._tape,
            effects.computed,
            effects.constants,
            effects.actions,
            leaves,
            structure,
        )
