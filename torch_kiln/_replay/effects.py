"""What an observed call changes outside the device's memory, as actions that a replay repeats."""

from typing import Any

from torch import Tensor

from torch_kiln._extension import core
from torch_kiln._replay.actions import NONE, Act, Action, Origin, Reference, RefusalError
from torch_kiln._replay.facts import MISSING, Access, Fact, Test
from torch_kiln._replay.kinds import VALUES, is_wrapper
from torch_kiln._replay.numbers import Number
from torch_kiln._replay.places import Places
from torch_kiln._replay.walk import Role, Walk
from torch_kiln._replay.watcher import Watcher


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    address = None if is_wrapper(tensor) else tensor.data_ptr()
    return address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_leaf


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_same_value(left: object, right: object) -> bool:
    """Unlike `==`, it distinguishes 1 from 1.0 and 0.0 from -0.0."""
    is_value = type(left) is type(right) is not Number and isinstance(left, VALUES)
    return left is right or (is_value and repr(left) == repr(right))


def _has_changed_inside(fact: Fact, value: Any) -> bool:
    expected: Any = fact.expected
    if fact.test is Test.SIZED:
        return isinstance(value, expected[0]) and len(value) != expected[1]
    return fact.test is Test.EQUAL and isinstance(value, set) and value != expected


class Effects:
    def __init__(
        self, walk: Walk, places: Places, observer: core.Observer, watcher: Watcher
    ) -> None:
        self.actions: list[Action] = []
        self.constants: list[object] = [None]
        self.computed: list[str] = []  # names on the tape
        self.tallies: set[int] = set()  # facts of numbers that the call has made from themselves
        self._walk = walk
        self._places = places
        self._observer = observer
        self._watcher = watcher
        self._made: dict[int, tuple[Tensor, Reference]] = {}
        self._referred: set[int] = set()  # facts
        tensors = ((index, walk.facts[index].value) for index in walk.tensors + walk.wrappers)
        self._before = {
            index: (_memory_of(tensor), _version_of(tensor), tensor.requires_grad)
            for index, tensor in tensors
        }

    def add(self, act: Act, subject: int, value: Reference = NONE) -> None:
        self.actions.append(Action(act, subject, value))

    def constant(self, value: object) -> Reference:
        if value is None:
            return NONE
        self.constants.append(value)
        return Reference(Origin.CONSTANT, len(self.constants) - 1)

    def refer_to(self, value: object, name: str) -> Reference:
        if type(value) is Number:
            value.tape.use(value)
            self.computed.append(value.name)
            return Reference(Origin.COMPUTED, len(self.computed) - 1)
        if isinstance(value, VALUES):
            return self.constant(value)
        if (index := self._walk.index_of.get(id(value))) is not None:
            self._referred.add(index)
            return Reference(Origin.FOUND, index)
        if type(value) is not Tensor:
            raise RefusalError(f"{name} is a new {type(value).__name__}, which Kiln cannot make")
        if id(value) not in self._made:
            self._made[id(value)] = value, self._make(value, name)
        return self._made[id(value)][1]

    def _make(self, tensor: Tensor, name: str) -> Reference:
        if tensor.is_cpu or not core.is_plain(tensor):
            raise RefusalError(f"{name} is not a dense tensor of the device")
        if vars(tensor):
            raise RefusalError(f"{name} has the attribute {next(iter(vars(tensor)))}")
        if tensor.requires_grad and not self._watcher.is_spent(tensor):
            raise RefusalError(f"{name} awaits a backward pass")
        origin = Origin.MADE_SPENT if tensor.requires_grad else Origin.MADE
        return Reference(origin, self._observer.add_result(tensor))

    def note_assignments(self) -> None:
        places = self._places
        for index, fact in enumerate(self._walk.facts):
            now = places.read(index)
            if _is_same_value(now, places.held[index]):
                if _has_changed_inside(fact, now):
                    raise RefusalError(f"it changes {fact.name}", self._walk.line_of(fact))
            elif self._is_tally(index, now):
                self.tallies.add(index)
            elif (
                now is MISSING
                or not places.can_write(index)
                or not isinstance(now, (*VALUES, Tensor))
            ):
                raise RefusalError(f"it changes {fact.name}", self._walk.line_of(fact))
            else:
                self.add(Act.ASSIGN, index, self.refer_to(now, fact.name))
                places.held[index] = now

    def _is_tally(self, index: int, now: object) -> bool:
        proxy = self._places.proxies.get(index)
        if proxy is None or self._walk.numbers[index] is Role.HYPERPARAMETER:
            return False
        return type(now) is Number and proxy.sources <= now.sources

    def note_changed_tensors(self) -> None:
        for index, (memory, version, requires_grad) in self._before.items():
            fact = self._walk.facts[index]
            tensor = fact.value
            if _memory_of(tensor) != memory:
                raise RefusalError(
                    f"it changes the memory, the layout or the history of {fact.name}"
                )
            if tensor.requires_grad != requires_grad:
                self._referred.add(index)
                self.add(Act.REQUIRE_GRADIENT, index, self.constant(tensor.requires_grad))
            if _version_of(tensor) != version:
                if tensor.is_cpu and index not in self._walk.counters:
                    cause = f"it changes {fact.name}, which is on the CPU"
                    raise RefusalError(cause, self._walk.line_of(fact))
                self._referred.add(index)
                self.add(Act.BUMP, index)

    def release_gradients(self, used: set[int], position: int) -> None:
        """Frees the last step's gradients at `position`, so that this step's reuse their memory."""
        replaced = {each.subject for each in self.actions if each.act is Act.ASSIGN}
        self.actions[position:position] = (
            Action(Act.RELEASE, index)
            for index in sorted(replaced - used - self._referred)
            if (fact := self._walk.facts[index]).access is Access.GRADIENT
            and fact.test is Test.TENSOR
        )
