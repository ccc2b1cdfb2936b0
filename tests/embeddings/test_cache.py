"""The cache changes no result, and counts as its model does."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.embeddings import reference
from tests.embeddings.reference import (
    DTYPES,
    OPTIMIZERS,
    as_batch,
    assert_same_state,
    make,
    random_batch,
    train,
)
from tests.support import assert_identical

SPECS = [(14, 3), (9, 20)]
FEATURES = [0, 1, 0]


def rows_of(indices, offsets):
    samples = (len(offsets) - 1) // len(FEATURES)
    return {
        (table, id)
        for feature, table in enumerate(FEATURES)
        for id in indices[offsets[feature * samples] : offsets[(feature + 1) * samples]].tolist()
    }


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    capacity=st.sampled_from([0, 1, 3, 8, 12, 17, 100]),
    optimizer=st.sampled_from(OPTIMIZERS),
    dtype=st.sampled_from(DTYPES),
    deferred=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_any_order_of_calls(policy, capacity, optimizer, dtype, deferred, seed):
    rng = random.Random(seed)
    options = {"feature_table_map": FEATURES, "optimizer": optimizer, "dtype": dtype}
    plain = make(SPECS, deferred=deferred, **options)
    model = reference.Cache(capacity, policy)
    with tempfile.TemporaryDirectory() as folder:
        stored = {"storage": folder, "cache_rows": capacity, "cache_policy": policy}
        cached = make(SPECS, deferred=deferred, **options, **stored)
        coming, pending = [], []
        for action in rng.choices(["prefetch", "look up", "backward", "step"], [3, 4, 4, 1], k=50):
            batch = random_batch(rng, [14, 9, 14], rng.randint(0, 3), longest=3)
            if action == "prefetch":
                cached.prefetch(*batch)
                model.prefetch(rows_of(*batch))
                coming.append(batch)
            elif action == "look up":
                batch = coming.pop(0) if coming and rng.random() < 0.8 else batch
                pending.append((cached(*batch), plain(*batch)))
                model.look_up(rows_of(*batch))
                assert torch.equal(*pending[-1])
            elif action == "backward" and pending:
                for result in pending.pop(rng.randrange(len(pending))):
                    (result - 1).square().sum().backward()
            elif action == "step":
                cached.step()
                plain.step()
                if rng.random() < 0.2:
                    cached.flush()
            assert cached.cache_stats() == model.stats
        assert_same_state(cached, plain)
        cached.close()
        assert_same_state(make(SPECS, seed=1, storage=folder, **options), plain)


@pytest.mark.parametrize(("policy", "hits"), [("lru", 2), ("lfu", 3)])
def test_policies_keep_different_rows(tmp_path, policy, hits):
    module = make([(5, 2)], storage=tmp_path, cache_rows=2, cache_policy=policy)
    for id in [0, 0, 0, 1, 2, 0]:
        train(module, *as_batch([id]))
    expected = {"hits": hits, "misses": 6 - hits, "evictions": 4 - hits, "prefetched": 0}
    assert module.cache_stats() == expected


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@pytest.mark.parametrize("depth", [1, 3])
def test_prefetched_batches_never_miss(tmp_path, policy, depth):
    specs = [(20_000, 16), (20_000, 5)]
    batches = [(torch.randint(20_000, (3000,)), torch.arange(0, 3001, 10)) for _ in range(12)]
    stored = {"storage": tmp_path, "cache_rows": 3000 * (depth + 2), "cache_policy": policy}
    cached, plain = make(specs, optimizer="adam", **stored), make(specs, optimizer="adam")
    for batch in batches[:depth]:
        cached.prefetch(*batch)
    for index, batch in enumerate(batches):
        for coming in batches[index + depth :][:1]:
            cached.prefetch(*coming)
        assert_identical(train(cached, *batch), train(plain, *batch))
    stats = cached.cache_stats()
    assert stats["misses"] == 0
    assert stats["evictions"] > 5000
    assert_same_state(cached, plain)


@pytest.mark.parametrize("cache_rows", [1, 8])
def test_row_that_is_prefetched_while_its_update_is_pending(tmp_path, cache_rows):
    module = make([(8, 1)], lr=1, storage=tmp_path, cache_rows=cache_rows)
    module.load_state_dict({"tables.0.weight": torch.zeros(8, 1)}, strict=False)
    result = module(*as_batch([3]))
    module(*as_batch([4]))
    module(*as_batch([]))
    module.prefetch(*as_batch([3]))
    result.sum().backward()
    assert module(*as_batch([3])).item() == -1


def test_threads_lose_no_update(tmp_path):
    module = make([(3000, 8)], lr=1, storage=tmp_path, cache_rows=500)
    module.load_state_dict({"tables.0.weight": torch.zeros(3000, 8)}, strict=False)
    ids = torch.randint(3000, (60, 400))

    def step(indices):
        offsets = torch.arange(0, 401, 4)
        module.prefetch(indices, offsets)
        module(indices, offsets).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(step, ids))
    expected = -ids.flatten().bincount(minlength=3000).float()[:, None].expand(-1, 8)
    assert_identical(module.state_dict()["tables.0.weight"], expected)
