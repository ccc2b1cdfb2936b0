"""The models and programs that are measured. Each function returns one step of its workload.

Weights and inputs are drawn on the CPU and then moved, so that every runner gets the same ones.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks.runners import Runner

Step = Callable[[], Tensor]

SWEEPS_PER_STEP = 10
PROMPT_LENGTH = 32
RECURRENT_LENGTH = 32


def repeated(runner: Runner, draw: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Two batches: a stale result cannot pass for a fresh one, and a loss can fall."""
    return itertools.cycle([draw().to(runner.device()) for _ in range(2)])


def training(optimizer: torch.optim.Optimizer, next_loss: Step) -> Step:
    """Runners compile the model alone, as is usual: an optimizer takes Inductor minutes."""

    def step() -> Tensor:
        loss = next_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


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
    batches = repeated(runner, lambda: torch.randint(words, (batch, 128)))
    forward = runner.compile(model)

    def next_loss() -> Tensor:
        tokens = next(batches)
        return forward(input_ids=tokens, labels=tokens, use_cache=False).loss

    return training(torch.optim.AdamW(model.parameters(), lr=1e-4), next_loss)


def bert_inference(shapes: Sequence[tuple[int, int]], runner: Runner) -> Step:
    config = transformers.BertConfig(
        num_hidden_layers=6, hidden_size=384, num_attention_heads=12, intermediate_size=1536
    )
    device = runner.device()
    forward = runner.compile(transformers.BertModel(config).to(device).eval())
    batches = itertools.cycle(
        [torch.randint(config.vocab_size, size).to(device) for size in shapes]
    )
    return torch.no_grad()(lambda: forward(input_ids=next(batches)).last_hidden_state)


def llama_decoding(runner: Runner) -> Step:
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
    cache = transformers.DynamicCache(config=config)
    prompt, tokens = torch.randint(config.vocab_size, (2, 1, PROMPT_LENGTH)).to(runner.device())
    calls = itertools.chain(
        [(model, prompt)],
        zip(
            itertools.repeat(runner.compile(model)),
            itertools.cycle([token.clone() for token in tokens.view(-1, 1, 1)]),
        ),
    )

    @torch.no_grad()
    def step() -> Tensor:
        forward, ids = next(calls)
        return forward(input_ids=ids, past_key_values=cache, logits_to_keep=1).logits

    return step


def resnet18_training(runner: Runner) -> Step:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config).to(runner.device()).train()
    images = repeated(runner, lambda: torch.randn(8, 3, 224, 224))
    labels = repeated(runner, lambda: torch.randint(1000, (8,)))
    forward = runner.compile(model)
    return training(
        torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9),
        lambda: forward(pixel_values=next(images), labels=next(labels)).loss,
    )


def classification(model: nn.Module, runner: Runner) -> Step:
    forward = runner.compile(model.to(runner.device()).eval())
    images = repeated(runner, lambda: torch.randn(4, 3, 224, 224))
    return torch.no_grad()(lambda: forward(pixel_values=next(images)).logits)


def resnet50_inference(runner: Runner) -> Step:
    config = transformers.ResNetConfig(num_labels=1000)
    return classification(transformers.ResNetForImageClassification(config), runner)


def vit_inference(runner: Runner) -> Step:
    config = transformers.ViTConfig(
        hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000
    )
    return classification(transformers.ViTForImageClassification(config), runner)


def mlp_training(runner: Runner) -> Step:
    model = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    ).to(runner.device())
    inputs = repeated(runner, lambda: torch.randn(64, 784))
    labels = repeated(runner, lambda: torch.randint(10, (64,)))
    forward = runner.compile(model)
    return training(
        torch.optim.Adam(model.parameters(), lr=1e-5),
        lambda: nn.functional.cross_entropy(forward(next(inputs)), next(labels)),
    )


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
    inputs = repeated(runner, lambda: torch.randn(RECURRENT_LENGTH, 32, 128))
    forward = runner.compile(model)
    return training(
        torch.optim.SGD(model.parameters(), lr=1e-2), lambda: forward(next(inputs)).square().mean()
    )


def heat_stencil(runner: Runner) -> Step:
    def diffuse(grid: Tensor) -> Tensor:
        for _ in range(SWEEPS_PER_STEP):
            centre = grid[1:-1, 1:-1]
            neighbours = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
            grid[1:-1, 1:-1] = centre + 0.2 * (neighbours - 4.0 * centre)
        return grid

    return partial(runner.compile(diffuse), torch.rand(1024, 1024).to(runner.device()))
