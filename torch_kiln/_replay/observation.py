"""One ordinary call, watched so closely that it can be repeated without its Python."""

import gc
import random
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from torch_kiln._extension import core
from torch_kiln._replay import optimizers
from torch_kiln._replay.actions import NONE, Act, Action, Origin, Reference, RefusalError
from torch_kiln._replay.facts import MISSING, WRITERS, Access, Fact, Row, Test, signature_of
from torch_kiln._replay.numbers import Number, Tape
from torch_kiln._replay.places import Places
from torch_kiln._replay.walk import VALUES, Role, Walk
from torch_kiln._replay.watcher import Watcher


class _ThreadState(threading.local):
    observation: "Observation | None" = None


thread = _ThreadState()


@dataclass
class Trial:
    """What an observation leaves. It refers to no tensor."""

    script: core.Script
    facts: list[Row]
    names: list[str]  # of the facts
    tensors: list[int]
    sources: list[int]
    tape: Tape
    computed: list[str]
    constants: list[object]
    actions: list[Action]
    leaves: list[Reference]
    structure: pytree.TreeSpec
    # Equal for two calls that must have done the same, if they read the same values.
    signature: tuple[object, ...] = field(init=False)

    def __post_init__(self) -> None:
        facts = [signature_of(row) for row in self.facts]
        self.signature = (self.script.variant(), list(self.tape.lines.values()), facts)


def _host_randomness() -> tuple[object, ...]:
    states: list[object] = [random.getstate(), core.host_bytes(torch.get_rng_state(), sys.maxsize)]
    if legacy := sys.modules.get("numpy.random"):
        _, key, *rest = legacy.get_state()
        states += (key.tobytes(), rest)
    return tuple(states)


def _identity_of(tensor: Tensor) -> tuple[int, int]:
    """Where it lies, and its version."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


class Observation:
    def __init__(self, roots: list[Any], walk: Walk, moving: list[int], log: core.CodeLog) -> None:
        """`moving` has the facts of the numbers that get stand-ins."""
        self.tape = Tape()
        self._roots = roots
        self._walk = walk
        self._facts = walk.facts
        self._log = log
        self._places = Places(walk, roots)
        self._stand_ins = {
            index: self.tape.add_source(self._facts[index].value)
            for index in moving
            if self._places.can_write(index)
        }
        self.sources = [*self._stand_ins, *walk.counters]
        counters = (self._facts[index].value for index in walk.counters)
        self._counts = {id(each): self.tape.add_source(each.item()) for each in counters}
        hosts = {id(self._facts[index].value) for index in walk.contents}
        self._watcher = Watcher(hosts, dict(self._counts))
        self._identities = {index: _identity_of(self._facts[index].value) for index in walk.tensors}
        self._randomness = _host_randomness()
        self._observer = core.Observer([self._facts[index].value for index in walk.tensors])
        self._refusal: RefusalError | None = None
        self._actions: list[Action] = []
        self._segments_run = 0
        self._tallies: list[int] = []
        self._made: dict[int, tuple[Tensor, Reference]] = {}
        self._computed: list[str] = []
        self._constants: list[object] = [None]
        self._tracks_gradients = torch.is_grad_enabled()

    def run(self) -> object:
        try:
            for index, stand_in in self._stand_ins.items():
                self._places.write(index, stand_in)
            function, args, kwargs = self._roots
            with self._watcher:
                self._listen(True)
                try:
                    return function(*args, **kwargs)
                finally:
                    self._listen(False)
        finally:
            self._places.restore(self._stand_ins)

    def close(self) -> None:
        self._stand_ins, self._counts, self._watcher.counts = {}, {}, {}
        self._places.held.clear()
        self.tape.close()

    def _listen(self, is_on: bool) -> None:
        thread.observation = self if is_on else None
        self._watcher.is_paused = not is_on
        self._observer.listen(is_on)
        (self._log.begin if is_on else self._log.end)()

    def step(self, optimizer: Optimizer, step: Callable[[Optimizer], object]) -> object:
        """Takes the place of an optimizer's step that has no arguments."""
        if optimizers.is_followed(optimizer):
            self._observer.begin_update()
            result = step(optimizer)
            self._end_segment()
            self._store_counts()
            return result
        self._listen(False)
        try:
            return self._leave_gap(optimizer, step)
        finally:
            self._listen(True)

    def _leave_gap(self, optimizer: Optimizer, step: Callable[[Optimizer], object]) -> object:
        self._end_segment()
        try:
            self._store_changes(is_final=False)
            if id(optimizer) not in self._walk.index_of:
                raise RefusalError("it steps an optimizer that Kiln cannot find", core.user_line())
            self._actions.append(
                Action(Act.STEP, self._walk.index_of[id(optimizer)], self._constant(step))
            )
        except RefusalError as refusal:
            self._refusal = self._refusal or refusal
        self._observer.note_gap()
        numbers = {
            index: stand_in
            for index, stand_in in self._stand_ins.items()
            if self._walk.numbers[index] is Role.HYPERPARAMETER
            and self._places.held[index] is stand_in
        }
        self._places.restore(numbers)
        for group in optimizer.param_groups:
            group.update({key: each.value for key, each in group.items() if type(each) is Number})
        drawn = core.default_generator().get_offset()
        result = step(optimizer)
        if result is not None or drawn != core.default_generator().get_offset():
            self._refusal = RefusalError(
                "an optimizer returns a result or draws random numbers", core.user_line()
            )
        for index, stand_in in numbers.items():
            if self._places.is_untouched(index):
                self._places.write(index, stand_in)
        # What the step has changed, it changes in a replay too.
        for index, fact in enumerate(self._facts):
            if (
                fact.access is Access.GRADIENT
                or self._walk.numbers.get(index) is Role.HYPERPARAMETER
            ):
                self._places.held[index] = self._places.read(index)
        return result

    def _end_segment(self) -> None:
        count = self._observer.end_segment()
        self._actions += (Action(Act.RUN, each) for each in range(self._segments_run, count))
        self._segments_run = count

    def _store_counts(self) -> None:
        for index in self._walk.counters:
            key = id(self._facts[index].value)
            if (count := self._watcher.counts[key]) is not self._counts[key]:
                self._counts[key] = count
                self._actions.append(Action(Act.COUNT, index, self._refer_to(count, "a count")))

    def _constant(self, value: object) -> Reference:
        if value is None:
            return NONE
        self._constants.append(value)
        return Reference(Origin.CONSTANT, len(self._constants) - 1)

    def _refer_to(self, value: Any, name: str) -> Reference:
        if type(value) is Number:
            self.tape.use(value)
            self._computed.append(value.name)
            return Reference(Origin.COMPUTED, len(self._computed) - 1)
        if isinstance(value, VALUES):
            return self._constant(value)
        if id(value) in self._walk.index_of:
            return Reference(Origin.FOUND, self._walk.index_of[id(value)])
        if id(value) not in self._made:
            self._made[id(value)] = value, self._make(value, name)
        return self._made[id(value)][1]

    def _make(self, value: object, name: str) -> Reference:
        if type(value) is not Tensor:
            raise RefusalError(f"{name} is a new {type(value).__name__}, which Kiln cannot make")
        if value.is_cpu or not core.is_plain(value):
            raise RefusalError(f"{name} is no dense tensor of the device")
        if value.requires_grad and not self._watcher.is_spent(value):
            raise RefusalError(f"{name} awaits a backward pass. Detach it, or use torch.no_grad()")
        origin = Origin.MADE_SPENT if value.requires_grad else Origin.MADE
        return Reference(origin, self._observer.add_result(value))

    def _store_changes(self, is_final: bool) -> None:
        places = self._places
        for index, fact in enumerate(self._facts):
            now = places.read(index)
            is_value = isinstance(now, VALUES) and type(now) is not Number
            if now is places.held[index] or (
                is_value
                and fact.test is Test.EQUAL
                and index not in self._stand_ins
                and signature_of((0, fact.access, None, fact.test, now))
                == signature_of((0, fact.access, None, fact.test, places.held[index]))
            ):
                if is_final:
                    self._check_contents(index, fact)
            elif not self._is_tally(index, now):
                if (
                    now is MISSING
                    or fact.access not in WRITERS
                    or not isinstance(now, (*VALUES, Tensor))
                ):
                    raise RefusalError(f"it changes {fact.name}")
                self._actions.append(Action(Act.ASSIGN, index, self._refer_to(now, fact.name)))
                places.held[index] = now

    def _is_tally(self, index: int, now: object) -> bool:
        """A number that only feeds itself, as a count of calls does, is left alone."""
        stand_in = self._stand_ins.get(index)
        if stand_in is None or type(now) is not Number or not stand_in.sources <= now.sources:
            return False
        if self._walk.numbers[index] is Role.HYPERPARAMETER:
            return False
        self._tallies.append(index)
        return True

    def _check_contents(self, index: int, fact: Fact) -> None:
        value = self._places.held[index]
        if fact.test is Test.TENSOR:
            return
        is_resized = (
            fact.test is Test.SIZED
            and isinstance(value, fact.expected[0])
            and len(value) != fact.expected[1]
        )
        if is_resized or (
            isinstance(value, set) and fact.test is Test.EQUAL and value != fact.expected
        ):
            raise RefusalError(f"it changes {fact.name}")

    def _check_tensors(self) -> None:
        used = {self._walk.tensors[each] for each in self._observer.used_tensors()}
        for index in self._walk.tensors:
            fact = self._facts[index]
            tensor = fact.value
            address, version = _identity_of(tensor)
            before, after = fact.expected[1], core.layout_of(tensor)
            if (
                before != after
                and tensor.is_leaf
                and core.layout_of(tensor.detach())[1:2] + after[3:] == before[1:2] + before[3:]
            ):
                self._actions.append(
                    Action(Act.REQUIRE_GRADIENT, index, self._constant(tensor.requires_grad))
                )
            elif before != after or address != self._identities[index][0]:
                raise RefusalError(
                    f"it changes the layout, the memory or the history of {fact.name}"
                )
            if version != self._identities[index][1]:
                if tensor.is_cpu and index not in self._walk.counters:
                    raise RefusalError(f"it changes {fact.name}, which is on the CPU")
                self._actions.append(Action(Act.BUMP, index))
            if index in used and tensor.grad_fn is not None and self._tracks_gradients:
                raise RefusalError(f"{fact.name} awaits a backward pass. Detach it")
        self._release_gradients(used)

    def _release_gradients(self, used: set[int]) -> None:
        """The last step's go before this one's are made, once nothing can call the replay off."""
        needed = used | {
            each.value.number for each in self._actions if each.value.origin is Origin.FOUND
        }
        needed |= {each.number for each in self._leaves if each.origin is Origin.FOUND}
        needed |= {
            each.subject for each in self._actions if each.act in (Act.BUMP, Act.REQUIRE_GRADIENT)
        }
        replaced = {each.subject for each in self._actions if each.act is Act.ASSIGN} - needed
        self._releases = [
            Action(Act.RELEASE, index)
            for index in sorted(replaced)
            if self._facts[index].access is Access.GRADIENT
            and self._facts[index].test is Test.TENSOR
        ]

    def _compare_host_memory(self) -> list[Fact]:
        """What the host may have computed with has to stay the same."""
        watcher = self._watcher
        uploaded = {self._walk.tensors[each] for each in self._observer.uploaded_tensors()}
        facts = []
        for index, contents in self._walk.contents.items():
            fact = self._facts[index]
            is_computed_with = id(fact.value) in watcher.computed_with
            is_followed = index in self._walk.counters or (
                index in uploaded and id(fact.value) in watcher.moved
            )
            if is_followed and not is_computed_with:
                continue
            if contents is not None:
                facts.append(
                    Fact(
                        index,
                        Access.SELF,
                        None,
                        None,
                        f"the contents of {fact.name}",
                        Test.CONTENTS,
                        contents,
                    )
                )
            elif is_computed_with or self._observer.has_constants():
                raise RefusalError(f"it computes on the CPU with {fact.name}, which is large")
        return facts

    def _check_leaks(self) -> None:
        self._watcher.forget_passes()
        torch.clear_autocast_cache()
        if self._observer.find_leak() is not None:
            gc.collect()
        if (line := self._observer.find_leak()) is not None:
            raise RefusalError("it keeps a tensor that it has made, and does not return it", line)

    def _raise_refusals(self) -> None:
        if reason := self._observer.refusal():
            raise RefusalError(*reason)
        if refusal := self._watcher.refusal or self._refusal:
            raise refusal

    def conclude(self, result: object) -> Trial:
        self._raise_refusals()
        if _host_randomness() != self._randomness:
            raise RefusalError("it draws random numbers on the CPU")
        self._end_segment()
        self._store_counts()
        leaves, structure = pytree.tree_flatten(
            result, is_leaf=lambda each: id(each) in self._walk.index_of
        )
        self._leaves = [self._refer_to(leaf, "its result") for leaf in leaves]
        self._store_changes(is_final=True)
        for index in self._tallies:
            if (line := self.tape.uses.get(self.sources.index(index))) is not None:
                raise RefusalError(f"it changes {self._facts[index].name}, and depends on it", line)
        self._check_tensors()
        facts = self._facts + self._compare_host_memory()
        self._check_leaks()
        script = self._observer.finish()
        if script is None:
            self._raise_refusals()
        if script is None or script.segment_count == 0 and not self._leaves:
            raise RefusalError("it does nothing on the device")
        for index in self._stand_ins:
            facts[index].test, facts[index].expected = Test.TYPE, type(facts[index].value)
        reads = script.reads()
        at = self._actions.index(Action(Act.RUN, reads[-1][0])) + 1 if reads else 0
        return Trial(
            script,
            [fact.row() for fact in facts],
            [fact.name for fact in facts],
            self._walk.tensors,
            self.sources,
            self.tape,
            self._computed,
            self._constants,
            [*self._actions[:at], *self._releases, *self._actions[at:]],
            self._leaves,
            structure,
        )
