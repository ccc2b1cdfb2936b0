"""Builds a recording from calls that agree, and links each dynamic scalar to its source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from torch_kiln._extension import core
from torch_kiln._replay.actions import Act, Action, Reference, RefusalError
from torch_kiln._replay.facts import Row
from torch_kiln._replay.numbers import make_function, text_of
from torch_kiln._replay.trial import Trial

_MAX_SAMPLES = 8
FIRST_CHECK = 256

# How PyTorch may transform a number before it reaches an operator or its gradient.
_DERIVATIONS: dict[str, Callable[[Any], float]] = {
    "{}": lambda number: number,
    "to_float32({})": core.to_float32,
    "-{}": lambda number: -number,
    "{} - 1": lambda number: number - 1,
    "1 - {}": lambda number: 1 - number,
    "1 / {}": lambda number: 1 / number,
    "1 / (1 - {})": lambda number: 1 / (1 - number),
}

_Column = tuple[float, ...]


@dataclass
class _Parts:
    script: core.Script
    facts: list[Row]
    tensors: list[int]
    sources: list[int]
    compute: Callable[..., object] | None
    links: list[tuple[int, int]]
    constants: tuple[object, ...]
    actions: list[Action]
    leaves: list[Reference]
    assemble: Callable[[Any], object] | None


class Recording(core.Recording):
    def __init__(self, parts: _Parts, names: list[str]) -> None:
        super().__init__(parts)
        # The core only borrows them.
        self._parts = parts
        self.names = names
        self.next_check = FIRST_CHECK


def _assembler(structure: pytree.TreeSpec) -> Callable[[Any], object] | None:
    if structure.is_leaf():
        return None
    is_flat = (
        structure.type in (tuple, list)
        and structure.num_nodes == structure.num_leaves + 1 == structure.num_children + 1
    )
    assemble: Callable[[Any], object] = structure.type if is_flat else structure.unflatten
    return assemble


def _varies(column: _Column) -> bool:
    return len(set(map(repr, column))) > 1


class Specialization:
    """The calls that had one signature, and read the same values."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.recording: Recording | None = None
        self._samples = [(trial.script.scalars(), trial.tape.passed)]
        self._agreeing = 1
        self._wanted = 2

    @property
    def is_learned(self) -> bool:
        return self._agreeing >= self._wanted

    def add(self, trial: Trial) -> None:
        """Raises if it differs for no known reason. More calls in a row must agree afterwards."""
        earlier, self.trial = self.trial, trial
        del self._samples[1 : 2 if len(self._samples) == _MAX_SAMPLES else 1]
        self._samples.append((trial.script.scalars(), trial.tape.passed))
        self._agreeing += 1
        try:
            _compare(earlier, trial)
            self._link()
        except RefusalError:
            self._samples, self._agreeing = self._samples[-1:], 1
            self._wanted *= 4
            raise

    def _candidates(
        self, passed: dict[str, _Column]
    ) -> Iterator[dict[_Column, list[tuple[str, str]]]]:
        for form, derive in _DERIVATIONS.items():
            table: dict[_Column, list[tuple[str, str]]] = {}
            for name, column in passed.items():
                try:
                    table.setdefault(tuple(map(derive, column)), []).append(
                        (name, form.format(name))
                    )
                except ArithmeticError:
                    continue
            yield table

    def _link(self) -> tuple[dict[int, str], list[str]]:
        """The expression of each dynamic scalar, and the conditions under which the links hold."""
        names = self.trial.tape.passed
        passed = {name: tuple(sample[name] for _, sample in self._samples) for name in names}
        tables = list(
            self._candidates({name: each for name, each in passed.items() if _varies(each)})
        )
        links: dict[int, str] = {}
        conditions: dict[str, None] = {}
        linked: set[str] = set()
        for index, column in enumerate(
            zip(*(scalars for scalars, _ in self._samples), strict=True)
        ):
            if not _varies(column):
                continue
            matches = next((table[column] for table in tables if column in table), None)
            if matches is None:
                line = self.trial.script.line_of_scalar(index)
                raise UnexplainedNumberError(
                    "an operator gets a number that changes, and is not an argument", line
                )
            links[index] = matches[0][1]
            linked.update(name for name, _ in matches)
            conditions.update({f"{other} != {links[index]}": None for _, other in matches[1:]})
        # The effect of the other numbers is unknown, so they must keep their values.
        conditions.update(
            {f"{name} != {text_of(names[name])}": None for name in names if name not in linked}
        )
        return links, [f"if {condition}: return None" for condition in conditions]

    def record(self) -> Recording:
        trial = self.trial
        expressions, conditions = self._link()
        results = [*trial.computed, *dict.fromkeys(expressions.values())]
        positions = {result: position for position, result in enumerate(results)}
        compute = None
        if trial.tape.uses:
            lines = (*trial.tape.lines.values(), *conditions)
            compute = make_function(len(trial.sources), lines, results)
        parts = _Parts(
            trial.script,
            trial.facts,
            trial.tensors,
            trial.sources,
            compute,
            [(index, positions[expression]) for index, expression in expressions.items()],
            tuple(trial.constants),
            trial.actions,
            trial.leaves,
            _assembler(trial.structure),
        )
        self.recording = Recording(parts, trial.names)
        return self.recording


class UnexplainedNumberError(RefusalError):
    pass


def _compare(earlier: Trial, later: Trial) -> None:
    line = later.script.first_difference(earlier.script)
    if line is not None or earlier.tape.passed.keys() != later.tape.passed.keys():
        raise RefusalError(
            "it runs other operators, or on other data, for arguments of the same shapes",
            line or "",
        )

    def effects(trial: Trial) -> tuple[object, ...]:
        constants: list[object] = [
            each if callable(each) else repr(each) for each in trial.constants
        ]
        # Views of one tensor share a version, so a call may seem to write more of them.
        actions = [each for each in trial.actions if each.act is not Act.BUMP]
        return actions, trial.leaves, trial.structure, trial.computed, constants

    if effects(earlier) != effects(later):
        raise RefusalError("it returns or stores something else for arguments of the same shapes")
