"""What is measured. To add a workload, write its step in steps.py, and list it below."""

import itertools
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks import networks, precision, pretrained, reads, steps
from benchmarks.breadth import graphs, images, physics, sequences
from benchmarks.runners import REFERENCE, RUNNERS, Runner
from benchmarks.steps import Step

COMMON_RUNNERS = (REFERENCE, "eager-malloc", "inductor", "kiln", "kiln-backend")
TRAINING_RUNNERS = (*COMMON_RUNNERS, "eager-fused", "inductor-step", "kiln-replay")
# Only a small step is short enough for the Python between Inductor's kernels to count.
SMALL_TRAINING_RUNNERS = (*TRAINING_RUNNERS, "inductor-step-cpp")
JAX_RUNNERS = ("jax", "jax-one-core")
# A recording holds for the sizes that it saw.
NEW_SIZE_RUNNERS = (*COMMON_RUNNERS, "inductor-max")
INFERENCE_RUNNERS = (*NEW_SIZE_RUNNERS, "kiln-replay")
ONNX_RUNTIME_RUNNERS = ("onnxruntime", "onnxruntime-fused")
ENGINE_RUNNERS = (*ONNX_RUNTIME_RUNNERS, "openvino")
# ONNX Runtime's second optimizer is for transformers.
CONVOLUTION_ENGINES = ("onnxruntime", "openvino")
KILN_RUNNERS = ("kiln", "kiln-replay")
COLD_STEPS = 3
# Untimed, after the cold start: a replaying runner learns from its first calls.
LEARNING_STEPS = 2
# Untimed too: weights are packed once several calls have left them unchanged.
PACKING_STEPS = 6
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
    # Whether one step's arithmetic and memory traffic are representative of all steps.
    has_census: bool = True
    reports_overheads: bool = False
    # Steady times are reported per call.
    calls_per_step: int = 1
    # False measures recording alone: Kiln runs the work when the result is read.
    reads_inside_timer: bool = True
    # Modules from the `bench` extra.
    needs: tuple[str, ...] = ()
    # Untimed, after the cold start.
    warm_steps: int = 0
    # Its result is tokens' states, whose mean is a text's embedding. `tolerance` is then how far
    # under 1 an embedding's cosine to eager's may lie.
    compares_embeddings: bool = False
    # Its tensors' memory and its cold start are judged against eager's.
    compares_costs: bool = False
    # They cannot run it, and a comparison with several peers does without them.
    unable_peers: tuple[str, ...] = ()


def tiny_calls(
    expression: str, bind: Callable[[Runner, torch.Tensor, torch.Tensor], Step], kiln: str = "kiln"
) -> Workload:
    """`bind` must return a built-in callable: a Python frame per call would flatter the ratio."""
    replays = RUNNERS[kiln].replays

    def make_step(runner: Runner) -> Step:
        call = bind(runner, *(torch.randn(4, 4).to(runner.device()) for _ in range(2)))

        def step() -> torch.Tensor:
            for _ in range(CALLS_PER_BATCH):
                result = call()
            return result

        return step

    return Workload(
        f"one call of `{expression}` on 4x4 tensors, in batches of {CALLS_PER_BATCH:,};"
        f" Kiln {'replays' if replays else 'only records'} it",
        make_step,
        steps_per_round=20,
        tolerance=0.0,
        runners=(REFERENCE, kiln),
        calls_per_step=CALLS_PER_BATCH,
        reads_inside_timer=replays,
        has_census=False,
    )


def network(title: str, problem: networks.Problem, steps_per_round: int) -> Workload:
    widths = "-".join(map(str, problem.widths))
    return Workload(
        f"training {title}: {widths}, batch {problem.batch_size}, Adam",
        partial(steps.network_training, problem),
        steps_per_round,
        tolerance=1e-3,
        runners=(*SMALL_TRAINING_RUNNERS, *JAX_RUNNERS),
    )


def reading(
    description: str, make_step: Callable[[Runner], Step], module: str, steps_per_round: int
) -> Workload:
    return Workload(
        description,
        make_step,
        steps_per_round,
        tolerance=1e-3,
        runners=(REFERENCE, "kiln"),
        has_census=False,
        reports_overheads=True,
        needs=(module,),
    )


def pretrained_inference(
    description: str,
    make_step: Callable[[Runner], Step],
    steps_per_round: int,
    engines: tuple[str, ...] = ENGINE_RUNNERS,
) -> Workload:
    return Workload(
        f"pretrained {description}",
        make_step,
        steps_per_round,
        tolerance=1e-4,
        runners=(REFERENCE, *engines, *KILN_RUNNERS),
        has_census=False,
        warm_steps=PACKING_STEPS,
    )


def encoder(
    checkpoint: pretrained.Checkpoint,
    batch: int,
    length: int,
    steps_per_round: int,
    is_int8: bool = False,
) -> Workload:
    workload = pretrained_inference(
        f"{checkpoint.title}, batch {batch}x{length}",
        partial(pretrained.encoding, checkpoint, batch, length, is_int8),
        steps_per_round,
    )
    if not is_int8:
        return workload
    return replace(
        workload,
        description=f"{workload.description}, in dynamic int8; eager stays in float32",
        tolerance=0.2,
        runners=(REFERENCE, *ONNX_RUNTIME_RUNNERS, *KILN_RUNNERS),
        needs=("torchao",),
        compares_embeddings=True,
    )


def classifier(
    checkpoint: pretrained.Checkpoint, steps_per_round: int, engines: tuple[str, ...]
) -> Workload:
    make_step = partial(pretrained.classification, checkpoint)
    return pretrained_inference(
        f"{checkpoint.title}, one image", make_step, steps_per_round, engines
    )


def in_bfloat16(name: str, how: str, change: Callable[[Runner], Runner]) -> Workload:
    workload = WORKLOADS[name]
    return replace(
        workload,
        description=f"{workload.description}; {how}",
        make_step=lambda runner: workload.make_step(change(runner)),
        # Eager rounds to eight bits after each operator, and a fused kernel does not.
        tolerance=5e-2,
        runners=tuple(
            each for each in workload.runners if each in (REFERENCE, "eager-fused", *KILN_RUNNERS)
        ),
        # The limit is that of float32.
        has_census=False,
    )


def broad(
    description: str, make_step: Callable[[Runner], Step], tolerance: float = 1e-3
) -> Workload:
    return Workload(
        description,
        make_step,
        steps_per_round=3,
        tolerance=tolerance,
        runners=(REFERENCE, "inductor", "kiln"),
        has_census=False,
        reports_overheads=True,
        warm_steps=PACKING_STEPS,
        compares_costs=True,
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
        partial(steps.bert_inference, [(8, 128)] * 2),
        steps_per_round=3,
        tolerance=1e-4,
        runners=(*INFERENCE_RUNNERS, *ENGINE_RUNNERS),
        warm_steps=PACKING_STEPS,
    ),
    "bert-shapes": Workload(
        "the same model at a new shape, from 2x8 to 8x128, on every call",
        partial(steps.bert_inference, random.Random(0).sample(SHAPES, len(SHAPES))),
        steps_per_round=7,
        tolerance=1e-4,
        runners=(*NEW_SIZE_RUNNERS, *ENGINE_RUNNERS),
        warm_steps=PACKING_STEPS,
        has_census=False,
        reports_overheads=True,
    ),
    "llama": Workload(
        "Llama decoding at SmolLM2-135M's sizes: one token at batch 1, with a growing cache",
        steps.llama_decoding,
        steps_per_round=9,
        tolerance=1e-4,
        runners=NEW_SIZE_RUNNERS,
        warm_steps=PACKING_STEPS,
        reports_overheads=True,
    ),
    "llama-static": Workload(
        f"the same with a static cache of {steps.STATIC_CACHE_LENGTH} tokens",
        partial(steps.llama_decoding, has_static_cache=True),
        steps_per_round=9,
        tolerance=1e-4,
        runners=INFERENCE_RUNNERS,
        warm_steps=PACKING_STEPS,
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
        runners=(*INFERENCE_RUNNERS, *CONVOLUTION_ENGINES),
        warm_steps=PACKING_STEPS,
    ),
    "vit": Workload(
        "ViT-S/16 inference: batch 4 at 224x224",
        steps.vit_inference,
        steps_per_round=3,
        tolerance=1e-4,
        runners=(*INFERENCE_RUNNERS, *ENGINE_RUNNERS),
        warm_steps=PACKING_STEPS,
    ),
    "mlp": network("an MLP", networks.MLP, steps_per_round=50),
    "mlp-small": network("an MLP", networks.SMALL_MLP, steps_per_round=100),
    "policy": network("a policy", networks.POLICY, steps_per_round=200),
    "pinn": replace(
        network("a physics-informed network on its second derivatives", networks.PINN, 100),
        # AOTAutograd cannot differentiate twice.
        runners=(REFERENCE, "eager-malloc", "eager-fused", "kiln", "kiln-replay", *JAX_RUNNERS),
        # FlopCounterMode refuses a gradient with respect to a module's input.
        has_census=False,
    ),
    "rnn": Workload(
        f"a gated cell's training in a Python loop: {steps.RECURRENT_LENGTH} iterations, batch 32,"
        " width 128, SGD",
        steps.recurrent_training,
        steps_per_round=15,
        tolerance=1e-3,
        runners=SMALL_TRAINING_RUNNERS,
    ),
    "stencil": Workload(
        f"five-point heat stencil: 1024x1024 float32, {steps.SWEEPS_PER_STEP} sweeps in place",
        steps.heat_stencil,
        steps_per_round=10,
        tolerance=1e-5,
        runners=(*COMMON_RUNNERS, "kiln-replay"),
    ),
    "ppo": reading(
        f"Stable-Baselines3's PPO on Pendulum: {reads.ROLLOUT_LENGTH} actions, then ten epochs",
        reads.ppo,
        "stable_baselines3",
        steps_per_round=1,
    ),
    "svi": reading(
        "Pyro's SVI of a hierarchical regression: 512 points, Adam",
        reads.svi,
        "pyro",
        steps_per_round=30,
    ),
    "metrics": reading(
        "mlp-small's step, and four of torchmetrics' scores of its batch",
        reads.scored_training,
        "torchmetrics",
        steps_per_round=30,
    ),
    "record-add": tiny_calls("a + b", lambda _, a, b: partial(operator.add, a, b)),
    "record-scale": tiny_calls("a * 2.0", lambda _, a, b: partial(operator.mul, a, 2.0)),
    "record-relu": tiny_calls("a.relu()", lambda _, a, b: a.relu),
    "replay-add": tiny_calls(
        "a + b",
        lambda runner, a, b: partial(runner.compile_step(operator.add), a, b),
        kiln="kiln-replay",
    ),
}
SMALL_STEPS = ("mlp-small", "policy", "pinn")
READING_PROGRAMS = ("ppo", "svi", "metrics")
# Of the headline. The stencil and the small steps would flatter its mean.
MODELS = (
    *("gpt2", "gpt2-dropout", "bert", "bert-shapes", "llama", "llama-static"),
    *("resnet18", "resnet50", "vit", "mlp", "rnn"),
)
# The others run only in their own parts of the suite, or when they are named.
DEFAULT_WORKLOADS = tuple(WORKLOADS)

PRETRAINED_FLOAT32 = {
    "minilm-1x16": encoder(pretrained.MINILM, 1, 16, steps_per_round=25),
    "minilm-8x128": encoder(pretrained.MINILM, 8, 128, steps_per_round=3),
    "resnet50-1": classifier(pretrained.RESNET50, 5, CONVOLUTION_ENGINES),
    "vit-base-1": classifier(pretrained.VIT_BASE, 3, ENGINE_RUNNERS),
}
PRETRAINED_INT8 = {
    "minilm-1x16-int8": encoder(pretrained.MINILM, 1, 16, steps_per_round=25, is_int8=True),
    "minilm-8x128-int8": encoder(pretrained.MINILM, 8, 128, steps_per_round=3, is_int8=True),
    "bert-base-1x128-int8": encoder(pretrained.BERT_BASE, 1, 128, steps_per_round=5, is_int8=True),
}
IN_BFLOAT16 = {
    f"{name}-{suffix}": in_bfloat16(name, how, change)
    for suffix, how, change, names in (
        ("bf16", "the model is in bfloat16", precision.with_bfloat16_model, ("llama",)),
        ("autocast", "under autocast to bfloat16", precision.with_autocast, ()),
    )
    for name in ("bert", "resnet50", *names, "gpt2", "resnet18")
}
BREADTH = {
    "gcn": broad("GCN training: 2 layers of width 64, 10,000 nodes, 100,000 edges", graphs.gcn),
    "gat": broad("the same of a GAT with 4 heads", graphs.gat),
    "gat-batches": broad(
        "that GAT on a graph of a new size, from 1,000 to 2,000 nodes, in every step",
        partial(graphs.gat, has_mini_batches=True),
    ),
    "unet": broad("training diffusers' UNet: 32 and 64 channels, batch 4 at 32x32", images.unet),
    "vae": broad("inference of diffusers' VAE: batch 2 at 64x64", images.vae, tolerance=1e-4),
    "translator": broad(
        "training with instance norm, a transposed convolution and bilinear upsampling:"
        " batch 4 at 128x128",
        images.translator,
    ),
    "lstm": broad(
        "training a bidirectional LSTM: 2 layers of width 128, 64 iterations, batch 32",
        partial(sequences.recurrence, torch.nn.LSTM, True),
    ),
    "gru": broad(
        "the same of a GRU in one direction", partial(sequences.recurrence, torch.nn.GRU, False)
    ),
    "lstm-packed": broad(
        "one layer of that LSTM on packed sequences of new lengths", sequences.packed_lstm
    ),
    "mamba": broad("training one layer of Mamba: width 128, batch 8x32", sequences.mamba),
    "experts": broad(
        "training Qwen3's mixture: 2 layers of width 256, 4 of 16 experts, batch 4x128",
        sequences.experts,
    ),
    "regnet": broad("training 4 blocks of RegNetY: groups of 8, batch 8 at 128x128", images.regnet),
    "mobilenet": broad("training 7 blocks of MobileNetV2: batch 8 at 128x128", images.mobilenet),
    "wav2vec2": broad("training a narrow wav2vec2: 4 seconds of sound", sequences.wav2vec2),
    "pinn-float64": replace(
        broad(
            "training a physics-informed 1-128-128-128-1 network: batch 2,048", physics.pinn, 1e-9
        ),
        runners=(REFERENCE, "kiln"),
        # AOTAutograd cannot differentiate twice.
        unable_peers=("inductor",),
    ),
    "bodies": broad(f"gravity between {physics.BODIES} bodies, in float64", physics.bodies, 1e-12),
    "radiation": broad(
        "light through 4,096 columns of 64 levels in 8 bands, by a cumulative sum in float64",
        physics.radiation,
        tolerance=1e-12,
    ),
    "periodic": broad(
        f"Gray-Scott reaction and diffusion by rolls: 512x512, {steps.SWEEPS_PER_STEP} sweeps",
        physics.reaction_diffusion,
        tolerance=1e-5,
    ),
}
WORKLOADS |= PRETRAINED_FLOAT32 | PRETRAINED_INT8 | IN_BFLOAT16 | BREADTH
