"""Steps of inference with pretrained weights, which are downloaded on first use."""

from dataclasses import dataclass
from functools import partial

import torch
import transformers

from benchmarks import prose, steps
from benchmarks.predictor import Predictor
from benchmarks.runners import Runner

PASSAGES = 64


@dataclass(frozen=True)
class Checkpoint:
    title: str
    repository: str

    @property
    def name(self) -> str:
        return self.repository.replace("/", "--")


MINILM = Checkpoint("all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2")
BERT_BASE = Checkpoint("BERT-base", "google-bert/bert-base-uncased")
RESNET50 = Checkpoint("ResNet-50", "microsoft/resnet-50")
VIT_BASE = Checkpoint("ViT-B/16", "google/vit-base-patch16-224")


def encoding(
    checkpoint: Checkpoint, batch: int, length: int, is_int8: bool, runner: Runner
) -> steps.Step:
    """Of real paragraphs, truncated to the length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.repository)
    cut = tokenizer(prose.paragraphs(), truncation=True, max_length=length).input_ids
    passages = torch.tensor([ids for ids in cut if len(ids) == length][:PASSAGES])
    load = partial(
        transformers.AutoModel.from_pretrained,
        checkpoint.repository,
        dtype=torch.float32,
        add_pooling_layer=False,
    )
    inputs = [each.clone() for each in passages.split(batch) if len(each) == batch]
    predictor = Predictor(checkpoint.name, load, "last_hidden_state", inputs, is_int8)
    return steps.inference(runner, predictor)


def classification(checkpoint: Checkpoint, runner: Runner) -> steps.Step:
    load = transformers.AutoModelForImageClassification.from_pretrained
    model = partial(load, checkpoint.repository, dtype=torch.float32)
    images = [torch.randn(1, 3, 224, 224) for _ in range(2)]
    return steps.inference(runner, Predictor(checkpoint.name, model, "logits", images))
