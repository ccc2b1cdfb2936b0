"""Small models of the common architectures, each with a source of batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

VOCABULARY = 211


def gpt2(layers=2, dropout=0.0):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=128,
        n_layer=layers,
        n_embd=48,
        n_head=4,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config)


def bert():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        hidden_size=48,
        num_attention_heads=4,
        intermediate_size=100,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return transformers.BertForMaskedLM(config)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=100,
        eos_token_id=None,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config)


def resnet18(activation="relu"):
    config = transformers.ResNetConfig(
        layer_type="basic",
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        num_labels=10,
        hidden_act=activation,
    )
    return transformers.ResNetForImageClassification(config)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(20, 50), nn.ReLU(), nn.Linear(50, 30), nn.Tanh(), nn.Linear(30, 5)
        )

    def forward(self, features, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(features), labels)}


def text(rows=3, length=17):
    tokens = torch.randint(1, VOCABULARY, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def padded_text(rows=3, length=17):
    batch = text(rows, length)
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, length // 2 + 1 :] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def images(rows=4, side=64):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows,))}


def features(rows=9):
    return {"features": torch.randn(rows, 20), "labels": torch.randint(5, (rows,))}


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    batch: Callable[..., dict[str, torch.Tensor]]


CASES = {
    "gpt2": Case(gpt2, text),
    "bert": Case(bert, padded_text),
    "llama": Case(llama, padded_text),
    "resnet18": Case(resnet18, images),
    "mlp": Case(Mlp, features),
}
