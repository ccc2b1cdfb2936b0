"""Trains a small DLRM on made-up clicks, with all its embedding tables behind one lookup."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_kiln
from torch_kiln.embeddings import TableBatchedEmbeddingBags

TABLE_ROWS = (20_000, 5_000, 1_000, 50)
# The first two features, say the item shown and the items seen before, share a table.
FEATURE_TABLES = (0, 0, 1, 2, 3)
DIM = 16
DENSE_FEATURES = 8
BATCH = 256
LONGEST_BAG = 3
CACHE_ROWS = 5_000
REPORT_EVERY = 50


class Batch(NamedTuple):
    dense: Tensor
    indices: Tensor
    offsets: Tensor
    clicks: Tensor


class DLRM(nn.Module):
    def __init__(self, storage: Path | None) -> None:
        super().__init__()
        self.tables = TableBatchedEmbeddingBags(
            [(rows, DIM) for rows in TABLE_ROWS],
            feature_table_map=FEATURE_TABLES,
            optimizer="rowwise_adagrad",
            lr=0.1,
            storage=storage,
            cache_rows=CACHE_ROWS if storage else None,
        )
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 64), nn.ReLU(), nn.Linear(64, DIM))
        vectors = 1 + len(FEATURE_TABLES)
        self.register_buffer("pairs", torch.triu_indices(vectors, vectors, 1), persistent=False)
        self.top = nn.Sequential(
            nn.Linear(DIM + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, dense: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom, self.tables(indices, offsets)], dim=1).unflatten(1, (-1, DIM))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], dim=1)).squeeze(1)


def clicks() -> Iterator[Batch]:
    """Each id has a hidden appeal, and a few ids are far more common than the rest."""
    appeals = [torch.randn(rows) for rows in TABLE_ROWS]
    while True:
        dense = torch.randn(BATCH, DENSE_FEATURES)
        logits = dense[:, 0].clone()
        lengths = torch.randint(LONGEST_BAG + 1, (len(FEATURE_TABLES), BATCH))
        ids = []
        for table, bags in zip(FEATURE_TABLES, lengths, strict=True):
            samples = torch.repeat_interleave(bags)
            ids.append((TABLE_ROWS[table] ** torch.rand(len(samples))).long() - 1)
            logits.index_add_(0, samples, appeals[table][ids[-1]])
        offsets = nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        yield Batch(dense, torch.cat(ids), offsets, torch.bernoulli(logits.sigmoid()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", choices=["kiln", "cpu"], default="kiln")
    parser.add_argument("--storage", type=Path, help="keep the tables in this folder")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    device = torch_kiln.device() if options.device == "kiln" else torch.device("cpu")
    model = DLRM(options.storage).to(device)
    # This trains the dense layers. The tables train themselves, during backward.
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    losses = []
    with_next = itertools.islice(itertools.pairwise(clicks()), options.steps)
    for step, (batch, coming) in enumerate(with_next, start=1):
        model.tables.prefetch(coming.indices, coming.offsets)
        *features, labels = (tensor.to(device) for tensor in batch)
        loss = nn.functional.binary_cross_entropy_with_logits(model(*features), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % REPORT_EVERY == 0 or step == options.steps:
            print(f"step {step}  loss {sum(losses) / len(losses):.4f}")
            losses.clear()

    if options.storage:
        print(model.tables.cache_stats())
    model.tables.close()


if __name__ == "__main__":
    main()
