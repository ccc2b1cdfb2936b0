"""What is measured. To add a workload, write a function that returns its step, and list it below.

Weights and inputs are drawn on the CPU and then moved, so that every runner gets the same ones.
"""

import itertools
import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.runners import REFERENCE, RUNNERS, Runner

Step = Callable[[], torch.Tensor]

SWEEPS_PER_STEP = 10
CALLS_PER_BATCH = 2000
SHAPES = list(itertools.product(range(1, 9), range(8, 129)))


@dataclass(frozen=True)
class Workload:
    description: str
    make_step: Callable[[Runner], Step]
    steps_per_round: int
    # Allowed difference from eager, as a fraction of the result's largest magnitude.
    tolerance: float
    runners: tuple[str, ...] = (REFERENCE, "inductor", "kiln")
    cold_steps: int = 3
    reports_overheads: bool = False
    # Steady times are reported per call.
    calls_per_step: int = 1
    # False measures recording alone: Kiln runs the work when the result is read.
    reads_inside_timer: bool = True


def gpt2_training(runner: Runner) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=6, n_embd=384, n_head=6, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0
    )
    device = runner.device()
    model = GPT2LMHeadModel(config).to(device).train()
    # Few enough to memorize, so that the loss falls and a wrong update shows in it.
    batches = itertools.cycle(
        [torch.randint(config.vocab_size, (4, 128)).to(device) for _ in range(2)]
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    # The model only, as is usual: compiling the optimizer's step too takes Inductor minutes.
    forward = runner.compile(model)

    def step() -> torch.Tensor:
        tokens = next(batches)
        loss = forward(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def bert_inference(shapes: Sequence[tuple[int, int]], runner: Runner) -> Step:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        num_hidden_layers=6, hidden_size=384, num_attention_heads=12, intermediate_size=1536
    )
    device = runner.device()
    forward = runner.compile(BertModel(config).to(device).eval())
    batches = itertools.cycle(
        [torch.randint(config.vocab_size, size).to(device) for size in shapes]
    )

    @torch.no_grad()
    def step() -> torch.Tensor:
        return forward(input_ids=next(batches)).last_hidden_state

    return step


def heat_stencil(runner: Runner) -> Step:
    def diffuse(grid: torch.Tensor) -> torch.Tensor:
        for _ in range(SWEEPS_PER_STEP):
            centre = grid[1:-1, 1:-1]
            neighbours = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
            grid[1:-1, 1:-1] = centre + 0.2 * (neighbours - 4.0 * centre)
        return grid

    return partial(runner.compile(diffuse), torch.rand(1024, 1024).to(runner.device()))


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
    )


WORKLOADS = {
    "gpt2": Workload(
        "GPT-2 training step: 6 layers, width 384, batch 4x128, AdamW (eager under Inductor)",
        gpt2_training,
        steps_per_round=3,
        tolerance=1e-3,
        runners=tuple(RUNNERS),
    ),
    "bert": Workload(
        "MiniLM-sized BERT inference: 6 layers, width 384, batch 8x128",
        # More than one batch, so that a stale result cannot pass for a fresh one.
        partial(bert_inference, [(8, 128)] * 2),
        steps_per_round=5,
        tolerance=1e-4,
    ),
    "bert-shapes": Workload(
        "the same model at a new shape, up to 8x128, on every call; its cold start is 64 calls",
        partial(bert_inference, random.Random(0).sample(SHAPES, len(SHAPES))),
        steps_per_round=9,
        tolerance=1e-4,
        runners=(REFERENCE, "kiln"),
        cold_steps=64,
        reports_overheads=True,
    ),
    "stencil": Workload(
        f"five-point heat stencil: 1024x1024 float32, {SWEEPS_PER_STEP} sweeps in place",
        heat_stencil,
        steps_per_round=10,
        tolerance=1e-5,
    ),
    "record-add": recording("a + b", lambda a, b: partial(operator.add, a, b)),
    "record-scale": recording("a * 2.0", lambda a, _: partial(operator.mul, a, 2.0)),
    "record-relu": recording("a.relu()", lambda a, _: a.relu),
}
