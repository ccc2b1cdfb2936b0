"""Runs many architectures forward and backward at small sizes, to find what Kiln handles badly."""

import argparse
import copy
import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

import torch_kiln
from benchmarks.arguments import positive
from benchmarks.report import Ratio, format_duration, format_table
from benchmarks.survey.architectures import ARCHITECTURES, Inputs
from benchmarks.targets import verdict
from torch_kiln import metrics

# Batch size, and the length of a text or a sound.
FIRST_SHAPE, SECOND_SHAPE = (4, 64), (3, 40)
TOLERANCE = 1e-4
LEAST_SPEEDUP, LEAST_MEAN = 1.1, 1.6
KINKED = (nn.ReLU, nn.ReLU6, nn.Hardsigmoid, nn.Hardswish)
HEADERS = (
    "architecture",
    "agrees",
    "difference",
    "cuts a step",
    "in Kiln's kernels",
    "kernels for a second shape",
    "speed-up",
)


@dataclass(frozen=True)
class Finding:
    name: str
    agrees: bool
    difference: float
    cuts: int
    share_in_kernels: float
    new_kernels: int
    speedup: Ratio
    unfused_seconds: dict[str, float]

    def cells(self) -> list[str]:
        return [
            self.name,
            "yes" if self.agrees else "NO",
            f"{self.difference:.0e}",
            str(self.cuts),
            f"{self.share_in_kernels:.0%}",
            str(self.new_kernels),
            str(self.speedup),
        ]


def take_step(model: nn.Module, inputs: Inputs) -> tuple[Tensor, list[Tensor]]:
    """The output, read by the host, and the gradients."""
    like = next(model.parameters())
    model.zero_grad()
    output = model(
        **{
            name: value.to(like.device, like.dtype if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
        }
    )
    output = output if isinstance(output, Tensor) else output[0]
    # Unlike a mean, this has a gradient through a final norm.
    output.sin().mean().backward()
    return output.detach().cpu(), [
        each.grad for each in model.parameters() if each.grad is not None
    ]


def results_of(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    output, gradients = take_step(model, inputs)
    return [output.double(), torch.cat([each.cpu().double().flatten() for each in gradients])]


def distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(
        float(((own - other).norm() / other.norm()).nan_to_num(math.inf)) for own, other in pairs
    )


def smoothed(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, KINKED):
            model.set_submodule(name, nn.SiLU())
    return model


def compare(eager: nn.Module, lazy: nn.Module, inputs: Inputs) -> tuple[bool, float]:
    """Rounding can put a value on the other side of a kink, which changes the gradients by a lot.

    Eager differs from its own float64 run in that way. So if the outputs agree and the gradients do
    not, the gradients are compared again without the kinks.
    """
    expected, actual = results_of(eager, inputs), results_of(lazy, inputs)
    difference = distance(actual, expected)
    if difference <= TOLERANCE or distance(actual[:1], expected[:1]) > TOLERANCE:
        return difference <= TOLERANCE, difference
    expected, actual = (results_of(smoothed(model), inputs) for model in (eager, lazy))
    return distance(actual, expected) <= TOLERANCE, difference


def seconds(model: nn.Module, inputs: Inputs) -> float:
    start = time.perf_counter()
    take_step(model, inputs)
    return time.perf_counter() - start


def survey(name: str, rounds: int) -> Finding:
    torch.manual_seed(0)
    eager = ARCHITECTURES[name].make_model()
    lazy = copy.deepcopy(eager).to(torch_kiln.device())
    first, second = (ARCHITECTURES[name].make_inputs(*each) for each in (FIRST_SHAPE, SECOND_SHAPE))
    agrees, difference = compare(eager, lazy, first)
    # With another model's kernels in the cache, a second shape could look free.
    torch_kiln.runtime.clear_cache()
    take_step(lazy, first)

    metrics.clear_all()
    with torch_kiln.explain() as step:
        take_step(lazy, first)
    _, executing_ns, _ = metrics.metric_data("ExecuteTime") or (0, 0, [])
    unfused: Counter[str] = Counter()
    for operator in step.unfused:
        unfused[operator.name] += operator.duration_ns

    ratios = [seconds(eager, first) / seconds(lazy, first) for _ in range(rounds)]
    with torch_kiln.explain() as other_shape:
        take_step(lazy, second)
    agrees_again, _ = compare(eager, lazy, second)
    return Finding(
        name,
        agrees and agrees_again,
        difference,
        len(step.cuts),
        1 - unfused.total() / executing_ns,
        len(other_shape.kernels),
        Ratio.of(ratios),
        {operator: ns / 1e9 for operator, ns in unfused.items()},
    )


def format_unfused(findings: Sequence[Finding]) -> str:
    users = Counter(name for finding in findings for name in finding.unfused_seconds)
    rows = [
        [name, str(count), format_duration(sum(f.unfused_seconds.get(name, 0) for f in findings))]
        for name, count in users.most_common()
    ]
    return format_table(rows, ("left to ATen", "architectures", "time in all")) if rows else ""


def format_targets(findings: Sequence[Finding]) -> str:
    speedups = {each.name: each.speedup.median for each in findings}
    slowest = min(speedups, key=speedups.__getitem__)
    targets = [(f"the lowest, {slowest}", speedups[slowest], LEAST_SPEEDUP)]
    # The target is the mean over all of them, so a subset cannot be judged.
    if speedups.keys() == ARCHITECTURES.keys():
        targets.append(("geometric mean", geometric_mean(speedups.values()), LEAST_MEAN))
    rows = [
        [name, f"{speedup:.2f}x", f"{least:.2f}x", verdict(speedup, least)]
        for name, speedup, least in targets
    ]
    return format_table(rows, ("target", "speed-up", "at least", "verdict"))


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="./dev bench survey", description=__doc__)
    parser.add_argument(
        "--architectures",
        nargs="+",
        choices=ARCHITECTURES,
        default=list(ARCHITECTURES),
        metavar="NAME",
        help="any of %(choices)s (default: all)",
    )
    parser.add_argument("--rounds", type=positive, default=5, help="(default: %(default)s)")
    arguments = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()

    findings, failures = [], []
    for name in tqdm(arguments.architectures, leave=False, disable=None):
        try:
            findings.append(survey(name, arguments.rounds))
        except Exception as error:
            failures.append(f"{name} raised {error!r}")
    failures += [f"{each.name} differs from eager" for each in findings if not each.agrees]
    if findings:
        print(format_table([each.cells() for each in findings], HEADERS), end="\n\n")
        print(format_unfused(findings), end="\n\n")
        print(format_targets(findings), end="\n\n")
        mean = geometric_mean(each.speedup.median for each in findings)
        print(f"{len(findings)} architectures; the geometric mean of the speed-ups is {mean:.2f}x")
    if failures:
        sys.exit("\n".join(failures))
