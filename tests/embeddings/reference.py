"""Independent models of the tables and of the cache, and batches to try them on."""

import itertools

import torch
import torch.nn.functional as F

from tests.support import assert_identical
from torch_kiln.embeddings import TableBatchedEmbeddingBags

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def make(specs, seed=0, **options):
    torch.manual_seed(seed)
    return TableBatchedEmbeddingBags(specs, **options)


def as_batch(*bags):
    """The bags of the first feature, and then those of the next."""
    offsets = [0, *itertools.accumulate(map(len, bags))]
    return torch.tensor([id for bag in bags for id in bag], dtype=torch.long), torch.tensor(offsets)


def random_batch(rng, rows_by_feature, samples, longest=4):
    return as_batch(
        *(
            [rng.randrange(rows) for _ in range(rng.randint(0, longest))]
            for rows in rows_by_feature
            for _ in range(samples)
        )
    )


def train(module, *batch):
    """One step, whose gradient depends on the weights."""
    result = module(*batch)
    (result - 1).square().sum().backward()
    return result.detach()


def assert_same_state(actual, expected):
    assert_identical(actual.state_dict(), expected.state_dict())


class Tables:
    """F.embedding_bag and the optimizers' formulas, in float64."""

    def __init__(self, weights, feature_tables, pooling, optimizer, eps, betas, weight_decay):
        self.weights = [weight.double().requires_grad_() for weight in weights]
        self.feature_tables = feature_tables
        self.pooling = pooling
        self.optimizer = optimizer
        self.eps, self.betas, self.weight_decay = eps, betas, weight_decay
        self.states = [{} for _ in weights]
        self.touched = [set() for _ in weights]
        self.steps = 0

    def __call__(self, indices, offsets, sample_weights=None):
        samples = (len(offsets) - 1) // len(self.feature_tables)
        results = []
        for feature, table in enumerate(self.feature_tables):
            bags = offsets[feature * samples : (feature + 1) * samples + 1].long()
            part = slice(bags[0], bags[-1])
            ids = indices[part].long()
            self.touched[table] |= set(ids.tolist())
            if self.pooling == "none":
                results.append(F.embedding(ids, self.weights[table]))
                continue
            scales = None if sample_weights is None else sample_weights[part]
            results.append(
                F.embedding_bag(
                    ids,
                    self.weights[table],
                    bags[:-1] - bags[0],
                    mode=self.pooling,
                    per_sample_weights=scales,
                )
            )
        return torch.cat(results, dim=0 if self.pooling == "none" else 1)

    @torch.no_grad()
    def step(self, lr):
        self.steps += 1
        for weight, state, touched in zip(self.weights, self.states, self.touched, strict=True):
            rows = sorted(touched)
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradient = gradient + self.weight_decay * weight
            direction, new_state = self.direction(gradient, state)
            weight[rows] -= lr * direction[rows]
            for name, values in new_state.items():
                state.setdefault(name, torch.zeros_like(values))[rows] = values[rows]
            weight.grad = None
            touched.clear()

    def direction(self, g, state):
        if self.optimizer == "sgd":
            return g, {}
        if self.optimizer == "adagrad":
            total = state.get("sum", 0) + g**2
            return g / (total.sqrt() + self.eps), {"sum": total}
        if self.optimizer == "rowwise_adagrad":
            total = state.get("sum", 0) + (g**2).mean(1)
            return g / (total.sqrt()[:, None] + self.eps), {"sum": total}
        beta1, beta2 = self.betas
        mean = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
        square = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g**2
        root = (square / (1 - beta2**self.steps)).sqrt()
        direction = mean / (1 - beta1**self.steps) / (root + self.eps)
        return direction, {"exp_avg": mean, "exp_avg_sq": square}

    def state_dict(self):
        return {
            f"tables.{table}.{name}": values.detach()
            for table, weight in enumerate(self.weights)
            for name, values in {"weight": weight, **self.states[table]}.items()
        }


class Cache:
    """The rules under "The cache" in docs/embeddings.md. A row is a pair of table and id."""

    def __init__(self, capacity, policy):
        self.capacity = capacity
        self.policy = policy
        self.clock = itertools.count()
        self.last_used, self.uses = {}, {}
        self.latest, self.coming = set(), []
        self.stats = {"hits": 0, "misses": 0, "evictions": 0, "prefetched": 0}

    def needed(self):
        return self.latest.union(*self.coming)

    def evict(self, size):
        needed = self.needed()

        def order(row):
            return row in needed, self.uses[row] * (self.policy == "lfu"), self.last_used[row]

        for row in sorted(self.uses, key=order)[: max(0, len(self.uses) - size)]:
            del self.uses[row], self.last_used[row]
            self.stats["evictions"] += 1
            # What was said of a row leaves the cache with it.
            for batch in (self.latest, *self.coming):
                batch.discard(row)

    def look_up(self, rows):
        self.latest = set(rows) | (self.coming.pop(0) if self.coming else set())
        for row in sorted(rows):
            self.stats["hits" if row in self.uses else "misses"] += 1
            self.uses[row] = self.uses.get(row, 0) + 1
            self.last_used[row] = next(self.clock)
        self.evict(self.capacity)

    def prefetch(self, rows):
        present = rows & self.uses.keys()
        self.coming.append(present)
        loaded = sorted(rows - present)[: self.capacity - len(self.needed())]
        self.evict(self.capacity - len(loaded))
        for row in sorted(present) + loaded:
            self.uses.setdefault(row, 0)
            self.last_used[row] = next(self.clock)
        present.update(loaded)
        self.stats["prefetched"] += len(loaded)
