"""A batch size for each feature and rank, by padding each feature with empty bags."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

Sizes = Sequence[Sequence[int]]


def pad_offsets(offsets: Tensor, sizes: Sizes, features: int) -> Tensor:
    if len(sizes) != features or any(len(each) != len(sizes[0]) for each in sizes):
        raise ValueError(
            f"batch_size_per_feature_per_rank needs a list for each of the {features} features, "
            f"all of one length, but it is {sizes}"
        )
    totals = [sum(each) for each in sizes]
    if any(size < 0 for each in sizes for size in each) or offsets.shape != (sum(totals) + 1,):
        raise ValueError(
            "batch_size_per_feature_per_rank must have no negative size, and add up to one less "
            f"than the {offsets.numel()} offsets, but it is {sizes}"
        )
    most = max(totals)
    parts = []
    for first, end in itertools.pairwise([0, *itertools.accumulate(totals)]):
        parts += [offsets[first:end], offsets[end : end + 1].expand(most - (end - first))]
    return torch.cat([*parts, offsets[-1:]])


def by_rank(padded: Tensor, sizes: Sizes, dims: list[int]) -> Tensor:
    """The bags without the padding, in one dimension: by rank, then feature, then sample."""
    blocks = [
        feature.split([*ranks, len(padded) - sum(ranks)])
        for feature, ranks in zip(padded.split(dims, dim=1), sizes, strict=True)
    ]
    flat = [ranks[rank].flatten() for rank in range(len(sizes[0])) for ranks in blocks]
    return torch.cat(flat) if flat else padded.flatten()
