"""The outcome of an observed call. It refers to no tensor."""

from dataclasses import dataclass, field

from torch.utils._pytree import TreeSpec

from torch_kiln._extension import core
from torch_kiln._replay.actions import Action, Reference
from torch_kiln._replay.facts import Row, signature_of
from torch_kiln._replay.numbers import Tape


@dataclass
class Trial:
    script: core.Script
    facts: list[Row]
    names: list[str]  # of the facts
    tensors: list[int]  # facts, in the script's order
    sources: list[int]  # facts, in the tape's order
    tape: Tape
    computed: list[str]
    constants: list[object]
    actions: list[Action]
    leaves: list[Reference]
    structure: TreeSpec
    # Equal for two calls that must have done the same, if they read the same values.
    signature: tuple[object, ...] = field(init=False)

    def __post_init__(self) -> None:
        facts = [signature_of(row) for row in self.facts]
        self.signature = (self.script.variant(), list(self.tape.lines.values()), facts)

    def name_of_source(self, source: int) -> str:
        return self.names[self.sources[source]]
