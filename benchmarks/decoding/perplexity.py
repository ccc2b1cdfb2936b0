"""Perplexity by llama-perplexity's method."""

import math

import torch
import transformers
from torch import Tensor

from benchmarks import prose

CONTEXT = 512


def text() -> str:
    return "\n\n".join(prose.paragraphs())


def split(tokens: Tensor, chunks: int) -> Tensor:
    return tokens[: chunks * CONTEXT].view(chunks, CONTEXT)


def perplexity(model: transformers.PreTrainedModel, chunks: Tensor) -> float:
    """Each chunk starts from an empty cache, and only its second half is scored."""
    scored = chunks.shape[1] - chunks.shape[1] // 2
    losses = []
    with torch.no_grad():
        for chunk in chunks:
            ids = chunk[None].to(model.device)
            logits = model(input_ids=ids, use_cache=False, logits_to_keep=scored).logits
            predictions, labels = logits.cpu()[0, :-1].float(), chunk[1 - scored :]
            losses.append(torch.nn.functional.cross_entropy(predictions, labels).item())
    return math.exp(sum(losses) / len(losses))
