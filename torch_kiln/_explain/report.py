"""The report's sections, and their form as text."""

import collections
from dataclasses import dataclass

from torch_kiln._explain.records import Call, Cost, Records

MAX_ENTRIES = 20


@dataclass(frozen=True)
class Entry:
    what: str
    cause: str
    line: str
    advice: str = ""


def milliseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.{1 if nanoseconds >= 1e6 else 3}f} ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def summary(records: Records) -> str:
    compiled = records.compiled
    parts = (
        counted(len(records.cuts), "cut"),
        counted(len(records.graphs), "new graph"),
        counted(sum(cut.is_new_plan for cut in records.cuts), "new plan"),
        f"{counted(len(compiled), 'kernel')} compiled"
        f" in {milliseconds(sum(kernel.duration_ns for kernel in compiled))}",
        f"{len(records.kernels) - len(compiled):,} loaded from disk",
    )
    return ", ".join(parts) + "."


def _cost_entry(cost: Cost) -> Entry:
    what = f"{cost.name}, {counted(cost.runs, 'run')}, {milliseconds(cost.duration_ns)}"
    return Entry(what, cost.cause, cost.line, cost.advice)


def _call_entry(call: Call, number: int) -> Entry:
    outcome = "replayed" if call.is_replayed else "not replayed"
    return Entry(f"{call.function}, {counted(number, 'call')} {outcome}", call.cause, call.line)


def sections(records: Records) -> dict[str, list[Entry]]:
    cuts = collections.Counter((cut.cause, cut.line, cut.advice) for cut in records.cuts)
    kernels = [cost for cost in records.costs if cost.is_kernel]
    found = {
        "Pure functions": [
            _call_entry(*each) for each in collections.Counter(records.calls).items()
        ],
        "Cuts": [Entry(counted(number, "cut"), *facts) for facts, number in cuts.most_common()],
        "New graphs": [Entry(f"graph {g.id}", g.cause, g.line, g.advice) for g in records.graphs],
        "Compiled kernels": [
            Entry(f"{kernel.name}, {milliseconds(kernel.duration_ns)}", kernel.cause, kernel.line)
            for kernel in records.compiled
        ],
        "Unfused operators": [_cost_entry(cost) for cost in records.unfused],
        "Most expensive kernels": [_cost_entry(cost) for cost in kernels[: MAX_ENTRIES // 2]],
    }
    return {title: entries for title, entries in found.items() if entries}


def render(records: Records) -> str:
    lines = [summary(records)]
    for title, entries in sections(records).items():
        lines += ["", title]
        # The last ones matter most, since a program that has warmed up should have none.
        is_chronological = title in ("New graphs", "Compiled kernels")
        shown = entries[-MAX_ENTRIES:] if is_chronological else entries[:MAX_ENTRIES]
        for entry in shown:
            lines.append(f"  {entry.what}: {entry.cause}" if entry.cause else f"  {entry.what}")
            lines += [
                f"    {text}" for text in (entry.line and f"at {entry.line}", entry.advice) if text
            ]
        if len(shown) < len(entries):
            lines.append(
                f"  and {len(entries) - len(shown):,} {'earlier' if is_chronological else 'more'}"
            )
    return "\n".join(lines)
