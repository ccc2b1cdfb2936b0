"""The report as one HTML page. It is built as an element tree, so names are always escaped."""

import collections
import itertools
from dataclasses import dataclass
from importlib import resources
from xml.etree.ElementTree import Element, SubElement, tostring

from torch_kiln._explain import report
from torch_kiln._explain.records import Box, Records

MAX_BARS = 400
MAX_ROWS = 500
MAX_DRAWINGS = 50
MAX_BOXES = 2000
WIDTH = 960
CHART_HEIGHT = 160
AXIS = 80
ROW = 24
GUTTER = 120
BOX_WIDTH = 430
MAX_LABEL = 56


@dataclass(frozen=True)
class _Step:
    number: int
    duration_ns: int
    compile_ns: int
    kernels: int


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    names = {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, names)
    element.text = text
    return element


def _steps(records: Records) -> list[_Step]:
    """A step ends at a sync or an optimizer's step; where there is none, at each cut."""
    cuts = records.cuts
    ends = [at for at, cut in enumerate(cuts) if cut.ends_step or at == len(cuts) - 1]
    if len(ends) == 1:
        ends = list(range(len(cuts)))
    compiles = collections.defaultdict(list)
    for kernel in records.compiled:
        compiles[kernel.cut].append(kernel.duration_ns)

    steps = []
    for number, (before, last) in enumerate(itertools.pairwise([-1, *ends]), 1):
        start = (
            cuts[before].start_ns + cuts[before].duration_ns if before >= 0 else cuts[0].start_ns
        )
        durations = [ns for at in range(before + 1, last + 1) for ns in compiles[at]]
        duration = cuts[last].start_ns + cuts[last].duration_ns - start
        steps.append(_Step(number, duration, sum(durations), len(durations)))
    return steps


def _chart(body: Element, steps: list[_Step]) -> None:
    stride = -(-len(steps) // MAX_BARS)
    bars = [
        max(steps[at : at + stride], key=lambda step: (step.kernels > 0, step.duration_ns))
        for at in range(0, len(steps), stride)
    ]
    _add(body, "h2", "Step times")
    note = "Orange is time spent compiling, and a dot marks each step that compiled."
    _add(body, "p", note + (f" A bar is the worst of {stride} steps." if stride > 1 else ""))
    svg = _add(body, "svg", viewBox=f"0 0 {WIDTH} {CHART_HEIGHT + 44}", role="img")
    longest = max(step.duration_ns for step in bars)
    floor = CHART_HEIGHT + 20
    for share in (0, 0.5, 1):
        y = floor - share * CHART_HEIGHT
        _add(svg, "line", x1=AXIS, x2=WIDTH, y1=y, y2=y, class_="grid")
        label = report.milliseconds(share * longest) if share else "0"
        _add(svg, "text", label, x=AXIS - 6, y=y + 4, text_anchor="end")

    pitch = min((WIDTH - AXIS) / len(bars), 40)
    for at, step in enumerate(bars):
        group = _add(svg, "g")
        took, compiled = (
            report.milliseconds(step.duration_ns),
            report.counted(step.kernels, "kernel"),
        )
        _add(group, "title", f"step {step.number}: {took}, {compiled} compiled")
        x, top = AXIS + at * pitch, floor - step.duration_ns / longest * CHART_HEIGHT
        for duration, kind in ((step.duration_ns, "bar"), (step.compile_ns, "compile")):
            height = duration / longest * CHART_HEIGHT
            _add(group, "rect", x=x, y=top, width=pitch * 0.8, height=height, class_=kind)
        if step.kernels:
            _add(group, "circle", cx=x + pitch * 0.4, cy=top - 8, r=4, class_="compile")
        if at % -(-len(bars) // 12) == 0:
            _add(
                svg, "text", str(step.number), x=x + pitch * 0.4, y=floor + 18, text_anchor="middle"
            )


def _table(body: Element, title: str, entries: list[report.Entry]) -> None:
    _add(body, "h2", title)
    table = _add(body, "table")
    head = _add(table, "tr")
    for heading in ("What", "Why", "Where"):
        _add(head, "th", heading)
    for entry in entries[:MAX_ROWS]:
        row = _add(table, "tr")
        _add(row, "td", entry.what)
        _add(_add(row, "td", entry.cause), "p", entry.advice, class_="advice")
        _add(_add(row, "td"), "code", entry.line)
    if len(entries) > MAX_ROWS:
        _add(body, "p", f"The first {MAX_ROWS} of {len(entries):,} are shown.")


def _label(box: Box) -> str:
    label = " ".join(name.removeprefix("aten::").partition(".")[0] for name in box.operators)
    return label if len(label) <= MAX_LABEL else label[: MAX_LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _drawing(body: Element, graph: int, boxes: list[Box], is_open: bool) -> None:
    kernels = sum(box.is_kernel for box in boxes)
    details = _add(body, "details", **({"open": ""} if is_open else {}))
    calls = report.counted(len(boxes) - kernels, "call")
    counts = f"{report.counted(kernels, 'kernel')}, {calls} of ATen"
    cut_short = f"; the first {MAX_BOXES:,} are drawn" if len(boxes) > MAX_BOXES else ""
    _add(details, "summary", f"Graph {graph}: {counts}{cut_short}")
    shown = boxes[:MAX_BOXES]
    svg = _add(details, "svg", viewBox=f"0 0 {WIDTH} {len(shown) * ROW}", role="img")
    for at, box in enumerate(shown):
        group = _add(svg, "g", class_="kernel" if box.is_kernel else "aten")
        _add(group, "title", "\n".join(filter(None, (*box.operators, box.cause, box.line))))
        y = (at + 0.5) * ROW
        for source in box.inputs:
            bend = GUTTER - min(10 + 14 * (at - source) ** 0.5, GUTTER * 1.3)
            start = (source + 0.5) * ROW
            _add(
                group,
                "path",
                d=f"M{GUTTER} {start} C{bend:.0f} {start} {bend:.0f} {y} {GUTTER} {y}",
            )
        _add(group, "rect", x=GUTTER, y=y - ROW / 2 + 2, width=BOX_WIDTH, height=ROW - 4, rx=4)
        _add(group, "text", _label(box), x=GUTTER + 8, y=y + 4)
        place = box.line.rpartition("/")[2]
        _add(group, "text", place, x=GUTTER + BOX_WIDTH + 10, y=y + 4, class_="line")


def render(records: Records) -> str:
    root = Element("html", lang="en")
    head = _add(root, "head")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width")
    _add(head, "title", "Kiln report")
    _add(head, "style", resources.files(__package__).joinpath("page.css").read_text("utf-8"))

    body = _add(root, "body")
    _add(body, "h1", "Kiln report")
    _add(body, "p", report.summary(records))
    if records.cuts:
        _chart(body, _steps(records))
    for title, entries in report.sections(records).items():
        _table(body, title, entries)
    if records.drawings:
        _add(body, "h2", "Graphs")
        _add(
            body,
            "p",
            "Steps run from the top. Blue ones are fused kernels, and lines carry results.",
        )
        runs = collections.Counter(cut.graph for cut in records.cuts)
        for rank, (graph, _) in enumerate(runs.most_common(MAX_DRAWINGS)):
            _drawing(body, graph, records.drawings[graph], is_open=rank == 0)
        if len(runs) > MAX_DRAWINGS:
            _add(body, "p", f"The {MAX_DRAWINGS} of {len(runs):,} that ran most often are drawn.")
    return "<!DOCTYPE html>\n" + tostring(root, encoding="unicode", method="html")
