"""`kiln demo`: trains a small GPT on Kiln, samples from it, and compares with eager PyTorch."""

import statistics

import torch
from tqdm import trange

import torch_kiln
from torch_kiln import metrics
from torch_kiln._demo.corpus import Corpus
from torch_kiln._demo.model import GPT
from torch_kiln._demo.trainer import Trainer

CPU = torch.device("cpu")
BATCH = 16
CONTEXT = 32
# Eager trains for only this long. Kiln uses the remaining time to reach a better sample.
COMPARED_STEPS = 40
PROMPT = "The potter "
SAMPLE_LENGTH = 300


def run(steps: int) -> None:
    """Needs at least two steps: a first and a steady one."""
    device = torch_kiln.device()
    corpus = Corpus()
    torch.manual_seed(0)
    model = GPT(len(corpus.alphabet), CONTEXT, width=96, heads=4, layers=2)
    warm_up_process(model, corpus)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"Training a GPT of {parameters:,} parameters on {len(corpus.tokens):,} characters,"
        f" on {device} with {torch.get_num_threads()} threads.",
        flush=True,
    )

    eager, kiln = Trainer(model, CPU, steps), Trainer(model, device, steps)
    metrics.clear_all()
    with trange(steps, unit="step") as progress:
        for step in progress:
            windows = corpus.random_windows(BATCH, CONTEXT + 1)
            # Alternating exposes both to the same load on the machine.
            if step < COMPARED_STEPS:
                eager.step(windows)
            kiln.step(windows)
            progress.set_postfix(loss=f"{kiln.losses[-1]:.3f}", refresh=False)
    # Before sampling, whose kernels are not part of a training step.
    table = comparison(eager, kiln)

    sample = kiln.model.sample(corpus.encode(PROMPT), SAMPLE_LENGTH, temperature=0.6)
    print(f"\n{corpus.decode(sample)}\n\n{table}")


def warm_up_process(model: GPT, corpus: Corpus) -> None:
    """Pays for PyTorch's lazy imports, threads and heap, which would fall on whoever ran first."""
    Trainer(model, CPU, total_steps=1).step(corpus.random_windows(BATCH, CONTEXT + 1))


def comparison(eager: Trainer, kiln: Trainer) -> str:
    compared = len(eager.losses)
    both = (eager, kiln)
    compile_time = metrics.metric_data("CompileTime")
    rows = [
        ("", "eager", "Kiln"),
        ("first step", *(milliseconds(side.seconds[0]) for side in both)),
        (
            "steady step",
            *(milliseconds(statistics.median(side.seconds[1:compared])) for side in both),
        ),
        ("kernels compiled", "-", str(metrics.counter_value("KernelCompile") or 0)),
        ("kernels from disk", "-", str(metrics.counter_value("PersistentCacheHit") or 0)),
        ("compile time", "-", milliseconds(compile_time[1] / 1e9 if compile_time else 0)),
        ("loss at step 1", *(f"{side.losses[0]:.4f}" for side in both)),
        (f"loss at step {compared}", *(f"{side.losses[compared - 1]:.4f}" for side in both)),
    ]
    return "\n".join(f"{label:<18}{left:>12}{right:>12}" for label, left, right in rows)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"
