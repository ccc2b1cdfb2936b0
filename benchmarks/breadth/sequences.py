"""Recurrent layers, a state-space model, a mixture of experts and a model of speech."""

import itertools

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.breadth.fitting import fitting
from benchmarks.runners import Function, Runner
from benchmarks.steps import Step, two

LENGTH, BATCH, WIDTH = 64, 32, 128
WORDS = 1000
# More than a run takes, so that no lengths come twice.
PACKED_BATCHES = 96


def recurrence(kind: type[nn.RNNBase], is_bidirectional: bool, runner: Runner) -> Step:
    return fitting(
        runner,
        kind(WIDTH, WIDTH, num_layers=2, bidirectional=is_bidirectional),
        lambda forward, inputs: forward(inputs)[0].square().mean(),
        two(lambda: (torch.randn(LENGTH, BATCH, WIDTH),)),
    )


def packed_lstm(runner: Runner) -> Step:
    lengths = itertools.cycle(torch.randint(8, LENGTH + 1, (PACKED_BATCHES, BATCH)))

    def loss_of(forward: Function, inputs: Tensor) -> Tensor:
        packed = pack_padded_sequence(inputs, next(lengths), enforce_sorted=False)
        return forward(packed)[0].data.square().mean()

    model = nn.LSTM(WIDTH, WIDTH, bidirectional=True)
    return fitting(runner, model, loss_of, two(lambda: (torch.randn(LENGTH, BATCH, WIDTH),)))


def language_model(runner: Runner, model: nn.Module, batch: int, length: int) -> Step:
    return fitting(
        runner,
        model,
        lambda forward, tokens: forward(input_ids=tokens, labels=tokens, use_cache=False).loss,
        two(lambda: (torch.randint(WORDS, (batch, length)),)),
    )


def mamba(runner: Runner) -> Step:
    # Otherwise torch.compile gets another algorithm than the loop.
    config = transformers.MambaConfig(
        vocab_size=WORDS, hidden_size=WIDTH, num_hidden_layers=1, use_associative_scan=False
    )
    return language_model(runner, transformers.MambaForCausalLM(config), 8, 32)


def experts(runner: Runner) -> Step:
    config = transformers.Qwen3MoeConfig(
        vocab_size=WORDS,
        hidden_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
    )
    return language_model(runner, transformers.Qwen3MoeForCausalLM(config), 4, 128)


def wav2vec2(runner: Runner) -> Step:
    config = transformers.Wav2Vec2Config(
        hidden_size=192,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=768,
        conv_dim=[128] * 7,
    )
    return fitting(
        runner,
        # Nothing is dropped or masked, since the runners would draw other masks.
        transformers.Wav2Vec2ForSequenceClassification(config).eval(),
        lambda forward, waves, labels: F.cross_entropy(forward(waves).logits, labels),
        two(lambda: (torch.randn(4, 16_000), torch.randint(config.num_labels, (4,)))),
    )
