"""The models and programs that are measured. Each function returns one step of its workload.

Weights and inputs are drawn on the CPU and then moved, so that every runner gets the same ones.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks.networks import LEARNING_RATE, Batch, Problem
from benchmarks.predictor import Predictor
from benchmarks.runners import Function, Runner

Step = Callable[[], Tensor]

SWEEPS_PER_STEP = 10
PROMPT_LENGTH = 32
STATIC_CACHE_LENGTH = 256
RECURRENT_LENGTH = 32


def two(draw: Callable[[], Batch]) -> list[Batch]:
    """With two batches, a stale result cannot pass for a fresh one, and a loss can fall."""
    return [draw(), draw()]


def feeding(runner: Runner, whole_step: Callable[..., Tensor], batches: Iterable[Batch]) -> Step:
    """The batches alternate as arguments, so that `whole_step` is the same on every call."""
    moved = [[tensor.to(runner.device()) for tensor in batch] for batch in batches]
    return partial(next, itertools.starmap(runner.compile_step(whole_step), itertools.cycle(moved)))


def training(
    runner: Runner,
    make_optimizer: Callable[..., torch.optim.Optimizer],
    loss_of: Callable[..., Tensor],
    batches: Iterable[Batch],
) -> Step:
    optimizer = make_optimizer(**runner.optimizer_options)

    def whole_step(*batch: Tensor) -> Tensor:
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return feeding(runner, whole_step, batches)


def inference(runner: Runner, predictor: Predictor) -> Step:
    """Each input starts on the CPU, as a request's does."""
    if runner.engine:
        # An engine compiles when it loads, so loading belongs to the cold start.
        load = cache(partial(runner.engine, predictor))
        arrays = itertools.cycle([each.numpy() for each in predictor.inputs])
        return lambda: load()(next(arrays))

    device = runner.device()
    model = predictor.model().to(device)
    if predictor.is_int8 and device.type != "cpu":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    forward, name, output = runner.compile(model), model.main_input_name, predictor.output
    predict = runner.compile_step(lambda x: getattr(forward(**{name: x}), output))
    inputs = itertools.cycle(predictor.inputs)
    return torch.no_grad()(lambda: predict(next(inputs).to(device)))


def gpt2_training(
    runner: Runner, *, dropout: float = 0.0, layers: int = 6, batch: int = 4, words: int = 50257
) -> Step:
    config = transformers.GPT2Config(
        vocab_size=words,
        n_layer=layers,
        n_embd=384,
        n_head=6,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
    )
    model = transformers.GPT2LMHeadModel(config).to(runner.device()).train()
    forward = runner.compile(model)
    return training(
        runner,
        partial(torch.optim.AdamW, model.parameters(), lr=1e-4),
        lambda tokens: forward(input_ids=tokens, labels=tokens, use_cache=False).loss,
        two(lambda: (torch.randint(words, (batch, 128)),)),
    )


def bert_inference(shapes: Sequence[tuple[int, int]], runner: Runner) -> Step:
    config = transformers.BertConfig(
        num_hidden_layers=6, hidden_size=384, num_attention_heads=12, intermediate_size=1536
    )
    inputs = [torch.randint(config.vocab_size, size) for size in shapes]
    model = partial(transformers.BertModel, config)
    return inference(runner, Predictor("bert", model, "last_hidden_state", inputs))


def llama_decoding(runner: Runner, *, has_static_cache: bool = False) -> Step:
    """The first step reads the prompt, uncompiled. Each later one adds a token to the cache."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).to(runner.device()).eval()
    if has_static_cache:
        cache = transformers.StaticCache(config=config, max_cache_len=STATIC_CACHE_LENGTH)
    else:
        cache = transformers.DynamicCache(config=config)
    prompt, tokens = torch.randint(config.vocab_size, (2, 1, PROMPT_LENGTH))

    def logits(forward: Function, ids: Tensor) -> Tensor:
        return forward(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits

    batches = [(token.clone(),) for token in tokens.view(-1, 1, 1)]
    decode = feeding(runner, partial(logits, runner.compile(model)), batches)

    def results() -> Iterator[Tensor]:
        while True:
            yield logits(model, prompt.to(runner.device()))
            room = STATIC_CACHE_LENGTH - PROMPT_LENGTH
            for _ in range(room) if has_static_cache else itertools.count():
                yield decode()
            cache.reset()

    return torch.no_grad()(partial(next, results()))


def resnet18_training(runner: Runner) -> Step:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config).to(runner.device()).train()
    forward = runner.compile(model)
    return training(
        runner,
        partial(torch.optim.SGD, model.parameters(), lr=1e-4, momentum=0.9),
        lambda images, labels: forward(pixel_values=images, labels=labels).loss,
        two(lambda: (torch.randn(8, 3, 224, 224), torch.randint(1000, (8,)))),
    )


def classification(name: str, make_model: Callable[[], nn.Module], runner: Runner) -> Step:
    images = [torch.randn(4, 3, 224, 224) for _ in range(2)]
    return inference(runner, Predictor(name, make_model, "logits", images))


def resnet50_inference(runner: Runner) -> Step:
    config = transformers.ResNetConfig(num_labels=1000)
    model = partial(transformers.ResNetForImageClassification, config)
    return classification("resnet50", model, runner)


def vit_inference(runner: Runner) -> Step:
    config = transformers.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000
    )
    return classification("vit", partial(transformers.ViTForImageClassification, config), runner)


def network_training(problem: Problem, runner: Runner) -> Step:
    if runner.is_jax:
        from benchmarks import in_jax

        return in_jax.training(problem)
    model, batches = problem.draw()
    forward = runner.compile(model.to(runner.device()))
    adam = partial(torch.optim.Adam, model.parameters(), lr=LEARNING_RATE)
    return training(runner, adam, partial(problem.loss, forward), batches)


class GatedRecurrence(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 2 * width)
        self.from_state = nn.Linear(width, 2 * width)

    def forward(self, inputs: Tensor) -> Tensor:
        state = torch.zeros_like(inputs[0])
        for x in inputs:
            gate, fresh = (self.from_input(x) + self.from_state(state)).chunk(2, dim=1)
            gate = gate.sigmoid()
            state = gate * state + (1 - gate) * fresh.tanh()
        return state


def recurrent_training(runner: Runner) -> Step:
    model = GatedRecurrence(128).to(runner.device())
    forward = runner.compile(model)
    return training(
        runner,
        partial(torch.optim.SGD, model.parameters(), lr=1e-2),
        lambda inputs: forward(inputs).square().mean(),
        two(lambda: (torch.randn(RECURRENT_LENGTH, 32, 128),)),
    )


def heat_stencil(runner: Runner) -> Step:
    def diffuse(grid: Tensor) -> Tensor:
        for _ in range(SWEEPS_PER_STEP):
            centre = grid[1:-1, 1:-1]
            neighbours = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
            grid[1:-1, 1:-1] = centre + 0.2 * (neighbours - 4.0 * centre)
        return grid

    return feeding(runner, runner.compile(diffuse), [(torch.rand(1024, 1024),)])
