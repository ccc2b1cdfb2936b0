"""What is measured. To add a workload, write its step in steps.py, and list it below."""

import itertools
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import steps
from benchmarks.runners import REFERENCE, Runner
from benchmarks.steps import Step

TRAINING_RUNNERS = (REFERENCE, "eager-malloc", "inductor", "kiln", "kiln-backend")
INFERENCE_RUNNERS = (*TRAINING_RUNNERS, "inductor-max")
COLD_STEPS = 3
CALLS_PER_BATCH = 2000
SHAPES = list(itertools.product(range(2, 9), range(8, 129)))


@dataclass(frozen=True)
class Workload:
    description: str
    make_step: Callable[[Runner], Step]
    steps_per_round: int
    # Allowed difference from eager, as a fraction of the result's largest magnitude.
    tolerance: float
    runners: tuple[str, ...] = TRAINING_RUNNERS
    # Whether one step's arithmetic and traffic stand for those of all.
    has_census: bool = True
    reports_overheads: bool = False
    # Steady times are reported per call.
    calls_per_step: int = 1
    # False measures recording alone: Kiln runs the work when the result is read.
    reads_inside_timer: bool = True


def recording(expression: str, bind: Callable[[torch.Tensor, torch.Tensor], Step]) -> Workload:
    """`bind` must return a built-in callable: a Python frame per call would flatter the ratio."""

    def make_step(runner: Runner) -> Step:
        call = bind(torch.randn(4, 4).to(runner.device()), torch.randn(4, 4).to(runner.device()))

        def step() -> torch.Tensor:
            for _ in range(CALLS_PER_BATCH):
                result = call()
            return result

        return step

    return Workload(
        f"one call of `{expression}` on 4x4 tensors, in batches of {CALLS_PER_BATCH:,};"
        " Kiln only records it",
        make_step,
        steps_per_round=20,
        tolerance=0.0,
        runners=(REFERENCE, "kiln"),
        calls_per_step=CALLS_PER_BATCH,
        reads_inside_timer=False,
        has_census=False,
    )


WORKLOADS = {
    "gpt2": Workload(
        "GPT-2 training: 6 layers, width 384, batch 4x128, AdamW",
        steps.gpt2_training,
        steps_per_round=1,
        tolerance=1e-3,
        runners=(*TRAINING_RUNNERS, "kiln-warm"),
    ),
    "gpt2-dropout": Workload(
        "the same with dropout of 0.1; runners draw other masks, so their losses are only near",
        partial(steps.gpt2_training, dropout=0.1),
        steps_per_round=1,
        tolerance=1e-2,
    ),
    "bert": Workload(
        "MiniLM-sized BERT inference: 6 layers, width 384, batch 8x128",
        # More than one batch, so that a stale result cannot pass for a fresh one.
        partial(steps.bert_inference, [(8, 128)] * 2),
        steps_per_round=3,
        tolerance=1e-4,
        runners=INFERENCE_RUNNERS,
    ),
    "bert-shapes": Workload(
        "the same model at a new shape, from 2x8 to 8x128, on every call",
        partial(steps.bert_inference, random.Random(0).sample(SHAPES, len(SHAPES))),
        steps_per_round=7,
        tolerance=1e-4,
        runners=INFERENCE_RUNNERS,
        has_census=False,
        reports_overheads=True,
    ),
    "llama": Workload(
        "Llama decoding at SmolLM2-135M's sizes: one token at batch 1, with a growing cache",
        steps.llama_decoding,
        steps_per_round=9,
        tolerance=1e-4,
        runners=INFERENCE_RUNNERS,
        reports_overheads=True,
    ),
    "resnet18": Workload(
        "ResNet-18 training: batch 8 at 224x224, SGD with momentum",
        steps.resnet18_training,
        steps_per_round=1,
        tolerance=1e-3,
    ),
    "resnet50": Workload(
        "ResNet-50 inference: batch 4 at 224x224",
        steps.resnet50_inference,
        steps_per_round=3,
        tolerance=1e-4,
        runners=INFERENCE_RUNNERS,
    ),
    "vit": Workload(
        "ViT-S/16 inference: batch 4 at 224x224",
        steps.vit_inference,
        steps_per_round=3,
        tolerance=1e-4,
        runners=INFERENCE_RUNNERS,
    ),
    "mlp": Workload(
        "a 784-256-256-10 MLP's training: batch 64, Adam",
        steps.mlp_training,
        steps_per_round=50,
        tolerance=1e-3,
    ),
    "rnn": Workload(
        f"a gated cell's training in a Python loop: {steps.RECURRENT_LENGTH} turns, batch 32,"
        " width 128, SGD",
        steps.recurrent_training,
        steps_per_round=15,
        tolerance=1e-3,
    ),
    "stencil": Workload(
        f"five-point heat stencil: 1024x1024 float32, {steps.SWEEPS_PER_STEP} sweeps in place",
        steps.heat_stencil,
        steps_per_round=10,
        tolerance=1e-5,
    ),
    "record-add": recording("a + b", lambda a, b: partial(operator.add, a, b)),
    "record-scale": recording("a * 2.0", lambda a, _: partial(operator.mul, a, 2.0)),
    "record-relu": recording("a.relu()", lambda a, _: a.relu),
}
