"""What an explanation lists. A `line` is a place in the user's program, or empty if unknown."""

from dataclasses import dataclass

from torch_kiln._extension import core


@dataclass(frozen=True)
class Cut:
    cause: str
    advice: str
    line: str
    graph: int
    operators: int
    is_new_plan: bool
    ends_step: bool
    start_ns: int
    duration_ns: int


@dataclass(frozen=True)
class Call:
    """A call of a pure function. `cause` says why it was not replayed."""

    function: str
    is_replayed: bool
    cause: str
    line: str


@dataclass(frozen=True)
class Graph:
    id: int
    cause: str
    advice: str
    line: str
    cut: int


@dataclass(frozen=True)
class Kernel:
    name: str
    cause: str
    line: str
    cut: int
    is_from_disk: bool
    duration_ns: int


@dataclass(frozen=True)
class Box:
    """One step of a plan: a kernel or an ATen fallback. `inputs` are positions of earlier boxes."""

    name: str
    is_kernel: bool
    operators: list[str]
    cause: str
    advice: str
    line: str
    inputs: list[int]


@dataclass(frozen=True)
class Cost:
    """All runs of one kernel, or of one unfused operator, from one line."""

    name: str
    is_kernel: bool
    cause: str
    advice: str
    line: str
    runs: int
    duration_ns: int


@dataclass(frozen=True)
class Records:
    cuts: list[Cut]
    graphs: list[Graph]
    kernels: list[Kernel]
    costs: list[Cost]
    drawings: dict[int, list[Box]]
    calls: list[Call]

    @classmethod
    def read(cls, journal: core.Journal, calls: list[Call]) -> "Records":
        cuts, graphs, kernels, totals, drawings = journal.read()
        boxes = ((Box(*box), runs, duration) for box, runs, duration in totals)
        costs = (Cost(b.name, b.is_kernel, b.cause, b.advice, b.line, n, ns) for b, n, ns in boxes)
        return cls(
            [Cut(*cut) for cut in cuts],
            [Graph(*graph) for graph in graphs],
            [Kernel(*kernel) for kernel in kernels],
            sorted(costs, key=lambda cost: -cost.duration_ns),
            {graph: [Box(*box) for box in drawing] for graph, drawing in drawings.items()},
            list(calls),
        )

    @property
    def compiled(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if not kernel.is_from_disk]

    @property
    def unfused(self) -> list[Cost]:
        return [cost for cost in self.costs if not cost.is_kernel]
