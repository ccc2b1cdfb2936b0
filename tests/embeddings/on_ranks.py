"""Sharded tables against the same tables in one process. test_sharding.py runs this once.

Each job forks its ranks, which saves their imports. They meet through a file, and talk over the
loopback interface. To run some checks alone:

    OMP_NUM_THREADS=1 python -m tests.embeddings.on_ranks EMPTY_FOLDER CHECK...
"""

import copy
import gc
import io
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import torch_kiln
from tests.embeddings.reference import OPTIMIZERS, as_batch, make, train
from tests.embeddings.test_folder import full_disk
from tests.embeddings.test_transfers import flip
from tests.support import assert_identical, assert_same, on, snippets
from torch_kiln.embeddings import ShardedEmbeddingBags, _folder, _records

# Three ranks share no table evenly, and the last gets no row of the second.
SPECS = [(20, 4), (2, 4), (7, 4)]
FEATURES = [0, 2, 1, 0]
MIXED = ["row", "row", "table"]
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def job(size, *calls):
    """Run the calls on each of `size` new ranks, and return their exit codes."""

    def run(rank):
        dist.init_process_group(
            "gloo", f"file://{meeting}", timedelta(seconds=120), world_size=size, rank=rank
        )
        for call in calls:
            call()
        dist.destroy_process_group()

    meeting = Path(tempfile.mkdtemp(dir="."), "store").absolute()
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


def succeed(size, *calls):
    assert job(size, *calls) == [0] * size


def sharded(specs=SPECS, **options):
    """Rank 0's seed is that of `plain`, and must be the one that counts."""
    torch.manual_seed(dist.get_rank())
    defaults = {"feature_table_map": FEATURES, "lr": 0.05, "process_group": dist.group.WORLD}
    return ShardedEmbeddingBags(specs, **defaults | options)


def plain(specs=SPECS, **options):
    return make(specs, **{"feature_table_map": FEATURES, "lr": 0.05, "rank_local": True} | options)


def batches(step, strays=0):
    """This rank's batch, all ranks' together, and this rank's samples and ids among the latter."""
    rng = random.Random(step)
    size, rank = dist.get_world_size(), dist.get_rank()
    # Batch sizes differ, and some are 0.
    owners = sorted(rng.choices(range(size - step % 2), k=7))
    bags = [
        (owner, [rng.randrange(SPECS[table][0] + strays) for _ in range(rng.randint(0, 4))])
        for table in FEATURES
        for owner in owners
    ]
    own = as_batch(*(bag for owner, bag in bags if owner == rank))
    ids = torch.tensor([owner == rank for owner, bag in bags for _ in bag])
    return own, as_batch(*(bag for _, bag in bags)), torch.tensor(owners) == rank, ids


def train_both(tables, reference, steps, compare=assert_same, strays=0):
    for step in steps:
        own, whole, samples, ids = batches(step, strays)
        expected = reference(*whole)
        ((expected - 1).square().sum() / dist.get_world_size()).backward()
        tables.prefetch(*own)
        rows = samples if len(expected) == len(samples) else ids
        compare(train(tables, *own), expected.detach()[rows])
        if step % 2:
            tables.step(), reference.step()
    compare(tables.full_state_dict(), dict(reference.state_dict()))


def trains_as_one_process():
    optimizers = itertools.cycle(OPTIMIZERS)
    # The last leaves two ranks without a row.
    for sharding, pooling in itertools.product(
        ["table", "row", MIXED, [1, 1, 1]], ["sum", "mean", "none"]
    ):
        options = {"pooling": pooling, "optimizer": next(optimizers), "weight_decay": 0.1}
        options["deferred"] = sharding in ("row", [1, 1, 1])
        specs = SPECS if pooling == "none" else [(20, 5), (2, 1), (7, 12)]
        train_both(sharded(specs, sharding=sharding, **options), plain(specs, **options), range(4))


def places_tables():
    held = {
        "table": [[(0, 20), None, None], [None, None, (0, 7)], [None, (0, 2), None]],
        "row": [[(0, 7), (0, 1), (0, 3)], [(7, 14), (1, 2), (3, 6)], [(14, 20), None, (6, 7)]],
    }
    for sharding, ranks in held.items():
        expected = [range(*rows or (0,)) for rows in ranks[dist.get_rank()]]
        assert sharded(sharding=sharding).local_rows() == expected


def keeps_the_bits_by_table():
    options = {"dtype": torch.bfloat16, "optimizer": "adam", "pooling": "mean"}
    train_both(sharded(**options), plain(**options), range(4), assert_identical)


def weighs_samples():
    for sharding, is_trained in [(MIXED, True), ([0, 0, 0], True), ([0, 0, 0], False)]:
        tables = sharded(sharding=sharding, average_gradients=is_trained)
        reference = plain(lr=0.05 / dist.get_world_size())
        own, whole, samples, ids = batches(0)
        weights = torch.linspace(-1, 2, len(ids), requires_grad=True)
        own_weights = weights.detach()[ids].double().requires_grad_()
        actual = train(tables.requires_grad_(is_trained), *own, own_weights)
        assert_same(actual, train(reference.requires_grad_(is_trained), *whole, weights)[samples])
        assert_same(own_weights.grad.float(), weights.grad[ids])
        assert_same(tables.full_state_dict(), dict(reference.state_dict()))


def sums_gradients_if_asked():
    tables, reference = sharded(sharding="row", average_gradients=False), plain()
    own, whole, _, _ = batches(0)
    train(tables, *own), train(reference, *whole)
    assert_same(tables.full_state_dict(), dict(reference.state_dict()))


def drops_stray_ids():
    for pooling, bounds_check in [("mean", "warn"), ("none", "warn"), ("sum", "redirect")]:
        options = {"pooling": pooling, "bounds_check": bounds_check}
        tables, reference = sharded(sharding=MIXED, **options), plain(**options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            train_both(tables, reference, [0, 2], strays=3)
        assert len(caught) == 1 + (tables.dropped_ids() > 0)
        dist.all_reduce(dropped := torch.tensor(tables.dropped_ids()))
        assert dropped == reference.dropped_ids() > 0


def raises_on_all_ranks():
    tables, is_odd = sharded(sharding=MIXED), dist.get_rank() == 1
    good = {"indices": torch.tensor([1, 1, 1, 1]), "offsets": torch.arange(5)}
    for change, error, message in [
        ({"indices": torch.tensor([1, 7, 1, 1])}, IndexError, r"table 2 \(feature 1\).* the id 7"),
        ({"offsets": torch.arange(4)}, ValueError, "but there are 4"),
        ({"indices": torch.ones(4)}, TypeError, "must be int32 or int64"),
        ({"per_sample_weights": torch.ones(3)}, ValueError, "the shape of indices"),
        ({"per_sample_weights": torch.ones(4)}, RuntimeError, "differ in per_sample_weights"),
    ]:
        with pytest.raises(error, match=message):
            tables(**good | change if is_odd else good)
    with pytest.raises(RuntimeError, match="the tables' gradient"), torch.set_grad_enabled(is_odd):
        tables(**good)
    with pytest.raises(RuntimeError, match="differ in the call"):
        (tables.prefetch if is_odd else tables)(**good)
    for options, message in [
        ({"optimizer": "adam" if is_odd else "sgd"}, "the same optimizer"),
        ({"sharding": "row" if is_odd else "table"}, "the same sharding"),
        ({"sharding": [0, 3, 0] if is_odd else "table"}, "or a rank below 3"),
        ({"rank_local": True}, "cannot be rank_local"),
    ]:
        with pytest.raises(ValueError, match=message):
            sharded(**options)
    with pytest.raises(TypeError, match=r"Use state_dict\(\)"):
        copy.deepcopy(tables)
    train_both(tables, plain(), range(2))


def converts_and_quantizes():
    bags = plain(seed=5).to_embedding_bags()
    options = {"feature_table_map": FEATURES, "sharding": MIXED}
    tables = ShardedEmbeddingBags.from_embedding_bags(bags, **options)
    assert_identical([bag.weight for bag in tables.to_embedding_bags()], [b.weight for b in bags])
    served, reference = tables.quantize(torch.int4), plain(seed=5).quantize(torch.int4)
    assert served.local_rows() == tables.local_rows()
    own, whole, samples, _ = batches(0)
    assert_same(served(*own), reference(*whole)[samples])
    loaded = ShardedEmbeddingBags(SPECS, dtype=torch.int4, **options)
    for state in (plain(seed=5).state_dict(), tables.state_dict(), served.state_dict()):
        loaded.load_state_dict(plain().state_dict())
        loaded.load_state_dict(state)
        assert_identical(loaded(*own), served(*own))


def loads_only_its_own_shard():
    tables, other = sharded(sharding="row", optimizer="adam"), plain(optimizer="adam")
    train_both(tables, other, range(2))
    torch.save(tables.state_dict(), file := io.BytesIO())
    dist.all_gather_object(files := [None] * dist.get_world_size(), file.getvalue())
    own, foreign = (
        torch.load(io.BytesIO(files[dist.get_rank() - shift]), weights_only=False)
        for shift in (0, 1)
    )
    fresh = sharded(sharding="row", optimizer="adam")
    with pytest.raises(RuntimeError, match="is not the shard of rank"):
        fresh.load_state_dict(foreign)
    with pytest.raises(RuntimeError, match="must be a tensor of 20 rows"):
        fresh.load_state_dict(own | {"tables.0.weight": own["tables.0.weight"].to_local()})
    fresh.load_state_dict(own)
    assert_identical(fresh.full_state_dict(), tables.full_state_dict())


@check
def three_ranks_train_as_one_process():
    succeed(3, trains_as_one_process, places_tables, weighs_samples, sums_gradients_if_asked)


@check
def bad_input_stops_all_ranks_and_changes_nothing():
    succeed(3, raises_on_all_ranks, drops_stray_ids, loads_only_its_own_shard)


@check
def tables_convert_and_keep_their_bits():
    succeed(2, keeps_the_bits_by_table, converts_and_quantizes)


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        torch.manual_seed(0)
        self.top = nn.Linear(16, 1)

    def forward(self, *batch):
        return (self.top(self.tables(*batch)) - 1).square().sum()


def fit(model, optimizer, steps, device="cpu"):
    is_parallel = isinstance(model, DistributedDataParallel)
    for step in steps:
        own, whole, _, _ = batches(step)
        optimizer.zero_grad()
        loss = model(*on(device, own)) if is_parallel else model(*whole) / dist.get_world_size()
        loss.backward()
        optimizer.step()


def with_optimizer(model):
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def parallel(sharding, device="cpu", **options):
    tables = sharded(sharding=sharding, optimizer="rowwise_adagrad", process_group=None, **options)
    return with_optimizer(DistributedDataParallel(Model(tables).to(device)))


def whole_state(model):
    tables = {f"tables.{key}": each for key, each in model.module.tables.full_state_dict().items()}
    return tables | {f"top.{key}": each for key, each in model.module.top.state_dict().items()}


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


@check
def a_checkpoint_moves_between_shardings_and_numbers_of_ranks():
    def save():
        model, optimizer = parallel(MIXED, storage="folder", cache_rows=3)
        reference, its_optimizer = with_optimizer(Model(plain(optimizer="rowwise_adagrad")))
        fit(model, optimizer, range(3)), fit(reference, its_optimizer, range(3))
        assert_same(whole_state(model), dict(reference.state_dict()))
        checkpoint.save(state_of(model, optimizer), checkpoint_id="saved")
        # This writer copies each tensor, and would lose a shard's place unless it is a DTensor.
        writer = checkpoint.FileSystemWriter("staged")
        checkpoint.async_save(state_of(model, optimizer), storage_writer=writer).result()
        torch.save(whole_state(model), f"whole-{dist.get_rank()}.pt")
        fit(model, optimizer, range(3, 5))
        again, optimizer = resumed(MIXED, "saved")
        fit(again, optimizer, range(3, 5))
        assert_identical(whole_state(again), whole_state(model))
        model.module.tables.close()

    def resumed(sharding, name):
        model, optimizer = parallel(sharding)
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_identical(whole_state(model), torch.load("whole-0.pt"))
        return model, optimizer

    def load_unsharded():
        model = Model(plain(optimizer="rowwise_adagrad", seed=1))
        checkpoint.load(state := {"model": get_model_state_dict(model)}, checkpoint_id="staged")
        model.load_state_dict(state["model"])
        assert_identical(dict(model.state_dict()), torch.load("whole-0.pt"))
        checkpoint.save(model.state_dict(), checkpoint_id="unsharded")
        model, _ = parallel(MIXED)
        checkpoint.load(state := get_model_state_dict(model), checkpoint_id="unsharded")
        set_model_state_dict(model, state)
        assert_identical(whole_state(model), torch.load("whole-0.pt"))

    succeed(3, save)
    succeed(2, lambda: resumed("table", "saved"), lambda: resumed("row", "staged"), load_unsharded)


@check
def the_device_compilers_and_replay_change_no_result():
    def run():
        device = torch_kiln.device()
        model, optimizer = parallel(MIXED, device)
        reference, its_optimizer = with_optimizer(Model(plain(optimizer="rowwise_adagrad")))
        fit(model, optimizer, [0, 2], device), fit(reference, its_optimizer, [0, 2])
        assert_same(whole_state(model), dict(reference.state_dict()))

        own = batches(0)[0]
        for wrap, place in [
            (lambda step: torch.compile(step, backend="eager"), "cpu"),
            (lambda step: torch_kiln.compile(step, is_fn_pure=True), device),
        ]:
            tables, expected = sharded(sharding=MIXED).to(place), sharded(sharding=MIXED)
            step, batch = wrap(lambda *batch, tables=tables: train(tables, *batch)), on(place, own)
            with warnings.catch_warnings(action="ignore", category=torch_kiln.ReplayWarning):
                for _ in range(6):
                    assert_same(step(*batch), train(expected, *own))
            assert_same(tables.full_state_dict(), expected.full_state_dict())

    def run_the_manual():
        (script,) = (each for each in snippets("docs/embeddings.md") if "Sharded" in each)
        with mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ):
            exec(script, {})
        assert Path("checkpoint/.metadata").exists()

    succeed(2, run_the_manual, run)


@check
def unsharded_tables_refuse_updates_under_several_ranks():
    # Made before there is a process group.
    tables = plain(rank_local=False)
    batch = as_batch([1], [1], [1], [1])

    def run():
        compiled = torch.compile(tables, backend="aot_eager", fullgraph=True)
        with pytest.raises(RuntimeError, match="Use ShardedEmbeddingBags, or pass rank_local"):
            train(compiled if dist.get_rank() else tables, *batch)
        with pytest.raises(RuntimeError, match="several ranks"):
            DistributedDataParallel(Model(tables))(*batch).backward()
        assert_identical(tables.state_dict(), plain().state_dict())

    def run_alone():
        assert_identical(train(tables, *batch), train(reference := plain(), *batch))
        assert_identical(tables.state_dict(), reference.state_dict())

    succeed(2, run)
    succeed(1, run_alone)


def stored(**options):
    defaults = {"sharding": "row", "optimizer": "adagrad", "storage": "folder", "cache_rows": 2}
    return sharded(**defaults | options)


def run_steps(tables, steps):
    for step in steps:
        train(tables, *batches(step)[0])
    return tables


def assert_at_step(tables, step):
    expected = run_steps(stored(storage=None, cache_rows=None), range(step))
    assert_identical(tables.full_state_dict(), expected.full_state_dict())


def kill(victims):
    """Once both ranks are here. A file tells, since a death could break a collective's end."""
    with Path("arrivals").open("a") as file:
        file.write(".")
    if dist.get_rank() in victims:
        deadline = time.monotonic() + 120
        while Path("arrivals").stat().st_size % 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)


def dying(victims, event):
    """The victims are killed before that sync or rename, which the others still do."""
    counter = itertools.count()

    def watched(function):
        def call(*arguments):
            is_last = next(counter) == event
            if not is_last or dist.get_rank() not in victims:
                function(*arguments)
            if is_last:
                kill(victims)

        return call

    _folder.Folder.sync, Path.replace = watched(_folder.Folder.sync), watched(Path.replace)


@check
def after_a_kill_all_shards_are_of_one_flush():
    # A flush syncs, renames, syncs, renames and syncs. It counts once any rank has renamed.
    kills = [([1], 0, False), ([0, 1], 1, False), *(([n % 2], n, True) for n in range(1, 5))]
    flushed = 0

    def train_and_die():
        tables = stored()
        assert_at_step(tables, flushed)
        run_steps(tables, range(flushed, flushed + 2))
        dying(victims, events)
        with pytest.raises(RuntimeError):
            tables.flush()
        with pytest.raises(RuntimeError, match="have been closed"):
            tables.state_dict()
        os._exit(0)

    def die_in_recovery():
        dying([1], 0)
        with pytest.raises(RuntimeError):
            stored()
        os._exit(0)

    for victims, events, counts in kills:
        assert job(2, train_and_die) == [-9 * (rank in victims) for rank in range(2)]
        flushed += 2 * counts
        if (victims, events) == ([1], 1):
            assert job(2, die_in_recovery) == [0, -9]

    def outlive_a_rank():
        tables = run_steps(stored(), [flushed])
        kill([1])
        with pytest.warns(UserWarning, match="lacks the last 1 updates"):  # noqa: PT031
            del tables
            gc.collect()
        os._exit(0)

    assert job(2, outlive_a_rank) == [0, -9]
    succeed(2, lambda: assert_at_step(stored(), flushed))


def on_rank_1(context):
    return context if dist.get_rank() == 1 else warnings.catch_warnings()


@check
def a_failing_disk_stops_all_ranks_and_loses_nothing():
    def run():
        with pytest.raises(RuntimeError, match="cannot reserve"), on_rank_1(full_disk(300)):
            stored()
        dist.barrier()
        assert not list(Path("folder").glob("*/*"))
        dist.barrier()
        tables = run_steps(stored(cache_rows=99), range(2))
        with pytest.raises(RuntimeError, match="cannot write"), on_rank_1(full_disk()):
            tables.flush()
        run_steps(tables, [2]).close()

        if dist.get_rank() == 1:
            # In both places of the shard's first row.
            rows = Path("folder/shard-1/rows.bin")
            flip(rows, 0), flip(rows, 4 * rows.stat().st_size)
        tables = stored()
        with pytest.raises(RuntimeError, match=r"shard-1/rows.bin\" is damaged: row 0 of table 0"):
            tables(*as_batch([10], [], [], []))
        whole = run_steps(stored(storage=None, cache_rows=None), range(3)).full_state_dict()
        tables.load_state_dict(whole)
        assert_at_step(tables, 3)

        tables.load_state_dict({"step": torch.tensor(dist.get_rank())}, strict=False)
        with pytest.raises(RuntimeError, match="a rank missed an update"):
            tables.flush()

    succeed(2, run)


@check
def a_folder_opens_only_as_it_was_sharded():
    def refuses(message, **options):
        def run():
            with pytest.raises((ValueError, RuntimeError), match=message):
                stored(**options)

        return run

    def make_two_versions():
        stored().close()
        if dist.get_rank() == 0:
            shutil.copytree("folder/shard-1", "mixed/shard-1")
        run_steps(stored(), range(2)).close()

    succeed(2, make_two_versions)
    shutil.copytree("folder/shard-0", "mixed/shard-0")
    description = json.loads(Path("folder/shard-1/tables.json").read_text())
    assert description["shard"] == {"rank": 1, "ranks": 2, "rows": [[10, 20], [1, 2], [4, 7]]}
    for storage, message in [("folder", "holds sharded tables"), ("folder/shard-1", "with shard=")]:
        with pytest.raises(ValueError, match=message):
            make(description["specs"], optimizer="adagrad", storage=storage)
    plain(storage="unsharded").close()
    succeed(3, refuses("has no shard for rank 2"))
    succeed(1, refuses("holds tables with shard="))
    succeed(
        2,
        refuses("holds tables with shard=", sharding="table"),
        refuses("not of one flush", storage="mixed"),
        refuses("not sharded", storage="unsharded"),
        lambda: assert_at_step(stored(), 2),
    )


@check
def a_killed_conversion_leaves_no_tables():
    def convert():
        tables = plain()
        _records.Layout.decode = lambda layout, values: (
            values[0] if layout.table < 2 else os.kill(os.getpid(), signal.SIGKILL)
        )
        tables.quantize(storage="served")

    def convert_again():
        served = plain().quantize(storage="served")
        assert_identical(served.to_embedding_bags()[2].weight, expected())

    def expected():
        return plain().quantize().to_embedding_bags()[2].weight

    assert job(1, convert) == [-9]
    assert {path.name for path in Path("served").iterdir()} == {"rows.bin", "tables.json.new"}
    succeed(1, convert_again)


def main(folder, names):
    _records._CHUNK_BYTES = 64
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # A rank that collected these would copy their pages.
    gc.freeze()
    for function in [each for each in CHECKS if not names or each.__name__ in names]:
        (folder / function.__name__).mkdir()
        os.chdir(folder / function.__name__)
        function()
        print("passed", function.__name__, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
