"""A lookup over all ranks: ids go to the ranks that hold their rows, and results come back."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_kiln._extension import core
from torch_kiln.embeddings._sharding.plan import Plan
from torch_kiln.embeddings._sharding.ranks import Exchange, Ranks

# The ranks' calls must agree in these, or they would wait in different collectives.
_TRAITS = ("the call", "per_sample_weights", "their gradient", "the tables' gradient")


@dataclass
class Routed:
    """A batch that has been sent, and the one that has come. Lists have an entry for each rank."""

    sent: core.Outgoing
    received: core.Incoming
    samples: list[int]
    id_counts: list[int]


class Lookups:
    def __init__(self, plan: Plan, ranks: Ranks, averages: bool) -> None:
        self.averages = averages
        self.dropped_ids = 0
        self._plan = plan
        self._ranks = ranks
        self._router = core.make_router(plan.whole, [*plan.placements], plan.served)
        self._dims = dims = plan.whole.feature_dims
        self._served_dims = [[dims[feature] for feature in each] for each in plan.served]

    def _check_weights(self, weights: Tensor, indices: Tensor) -> None:
        if self._plan.whole.pooling != "sum":
            raise ValueError('per_sample_weights need pooling="sum"')
        if not weights.is_floating_point():
            raise TypeError(f"per_sample_weights must be floating point, not {weights.dtype}")
        if weights.shape != indices.shape:
            raise ValueError(
                f"per_sample_weights must have the shape of indices, {list(indices.shape)}, not "
                f"{list(weights.shape)}"
            )

    def route(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        anchor: Tensor | None = None,
    ) -> Routed:
        """A prefetch has no anchor."""
        ranks, served = self._ranks, self._plan.served
        failure = None
        try:
            sent = self._router.split(indices.cpu(), offsets.cpu())
            if weights is not None:
                self._check_weights(weights, indices)
            traits = [anchor is not None, weights is not None] + [
                each is not None and each.requires_grad and torch.is_grad_enabled()
                for each in (weights, anchor)
            ]
            headers = [[sent.lengths.shape[1], count, *traits] for count in sent.id_counts]
        except Exception as error:
            failure, headers = error, [[-1] * (2 + len(_TRAITS))] * ranks.size
        lengths = [len(headers[0])] * ranks.size
        theirs = ranks.exchange(torch.tensor(headers, device="cpu").flatten(), lengths, lengths)
        samples, counts, *their_traits = theirs.view(ranks.size, -1).T.tolist()
        if min(samples) < 0:
            ranks.fail(failure)
        for name, values in zip(_TRAITS, their_traits, strict=True):
            if len(set(values)) > 1:
                raise RuntimeError(f"all ranks must look up alike, but they differ in {name}")

        own_samples, own_features = samples[ranks.rank], len(served[ranks.rank])
        messages = ranks.exchange(
            sent.messages,
            [len(each) * own_samples + n for each, n in zip(served, sent.id_counts, strict=True)],
            [own_features * each + n for each, n in zip(samples, counts, strict=True)],
        )
        return Routed(sent, self._router.join(ranks.rank, messages, samples), samples, counts)

    def look_up(
        self,
        look_up_shard: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor],
        anchor: Tensor,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
    ) -> Tensor:
        ranks = self._ranks
        batch = self.route(indices, offsets, weights, anchor)
        share = ranks.size if self.averages else 1
        if weights is not None:
            # Their gradient is this rank's own, so it undoes the average.
            weights = weights.to("cpu", torch.float32).index_select(0, batch.sent.positions)
            counts = batch.sent.id_counts, batch.id_counts
            arrived = Exchange.apply(weights, anchor.detach(), ranks, *counts, share)
            weights = arrived.index_select(0, batch.received.positions)
        result = look_up_shard(anchor, batch.received.ids, batch.received.offsets, weights)

        def give_back(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
            sizes = [rows.shape[1] * count for count in sent]
            flat: Tensor = Exchange.apply(rows.flatten(), anchor, ranks, sizes, received, 1 / share)
            return flat

        if self._plan.whole.pooling == "none":
            dim = self._dims[0]
            rows = torch.empty_like(result).index_copy_(0, batch.received.positions, result)
            flat = give_back(rows, batch.id_counts, [dim * n for n in batch.sent.id_counts])
            zeros = flat.new_zeros(len(indices), dim)
            result = zeros.index_copy_(0, batch.sent.positions, flat.view(-1, dim))
        else:
            sizes = [batch.samples[ranks.rank] * sum(dims) for dims in self._served_dims]
            result = self._pool(give_back(result, batch.samples, sizes).split(sizes), batch.sent)
        self._count_dropped(batch.sent)
        return result

    def _pool(self, blocks: tuple[Tensor, ...], sent: core.Outgoing) -> Tensor:
        """Add up each feature's partial sums, in the order of the ranks."""
        samples = sent.lengths.shape[1]
        sums: dict[int, Tensor] = {}
        for block, features, dims in zip(blocks, self._plan.served, self._served_dims, strict=True):
            parts = block.view(samples, sum(dims)).split(dims, dim=1)
            for feature, part in zip(features, parts, strict=True):
                sums[feature] = sums[feature] + part if feature in sums else part
        columns = [sums[feature] for feature in range(len(sums))]
        if self._plan.whole.pooling == "mean":
            lengths = sent.lengths.clamp(min=1).float()
            columns = [each / n[:, None] for each, n in zip(columns, lengths, strict=True)]
        return torch.cat(columns, dim=1)

    def _count_dropped(self, sent: core.Outgoing) -> None:
        check = self._plan.whole.bounds_check
        is_first = sent.dropped > 0 and self.dropped_ids == 0
        self.dropped_ids += sent.dropped
        if is_first and check != "redirect_quietly":
            fate = "are dropped" if check == "warn" else "read row 0"
            message = f"{sent.complaint}. Such ids {fate}, and dropped_ids() counts them"
            warnings.warn(message, stacklevel=1)
