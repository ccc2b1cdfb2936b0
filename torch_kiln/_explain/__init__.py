"""`explain()`: every cut, new graph and compiled kernel, with its cause and the user's line."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from torch_kiln._explain import calls, page, report
from torch_kiln._explain.records import Call, Cost, Cut, Graph, Kernel, Records
from torch_kiln._extension import core


class Explanation:
    """What the device did inside `explain()`. `str()` of it is the report."""

    def __init__(self) -> None:
        self._journal = core.Journal()
        self._calls: list[Call] = []

    def _read(self) -> Records:
        return Records.read(self._journal, self._calls)

    @property
    def cuts(self) -> list[Cut]:
        """Every cut that ran something, in order."""
        return self._read().cuts

    @property
    def calls(self) -> list[Call]:
        """Every call of a function that was compiled with `is_fn_pure`, in order."""
        return list(self._calls)

    @property
    def graphs(self) -> list[Graph]:
        """The graphs that were not in memory."""
        return self._read().graphs

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that were compiled, or loaded from disk."""
        return self._read().kernels

    @property
    def unfused(self) -> list[Cost]:
        """The operators that fell back to ATen, the most expensive first."""
        return self._read().unfused

    def __str__(self) -> str:
        return report.render(self._read())

    def html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page, with a chart of the steps and a drawing of each graph."""
        Path(path).write_text(page.render(self._read()), encoding="utf-8")


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Watch every thread's cuts. What is still pending at the end is not run, and not listed."""
    explanation = Explanation()
    core.watch(explanation._journal, True)
    calls.logs[id(explanation)] = explanation._calls
    try:
        yield explanation
    finally:
        del calls.logs[id(explanation)]
        core.watch(explanation._journal, False)
