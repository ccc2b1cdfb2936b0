"""How rows get to the disk and back: in batches, and checked."""

import os
import re
from pathlib import Path

import pytest
import torch

from tests.embeddings.reference import as_batch, assert_same_state, make, train
from tests.support import assert_identical, run_python
from torch_kiln.embeddings import _memory

SPECS = [(4000, 6), (3000, 33)]
# Of a row of the first table in the file, with its checksum.
STORED_BYTES = 6 * 4 + 4


@pytest.fixture(params=[True, False], ids=["mapped", "calls"])
def where(request, tmp_path):
    return {"storage": tmp_path, "mmap": request.param}


def large_batch():
    return torch.randint(3000, (1200,)), torch.arange(0, 1201, 4)


def plain_calls():
    text = Path("/proc/self/io").read_text()
    return sum(map(int, re.findall(r"sysc[rw]: (\d+)", text)))


def is_mapped(folder):
    return str(folder / "rows.bin") in Path("/proc/self/maps").read_text()


def flip(path, bit):
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, bit // 8)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@pytest.mark.parametrize(("cache_rows", "depth"), [(0, 0), (700, 1), (3400, 1), (3400, 11)])
def test_large_batches_keep_the_bits_without_a_call_for_each_row(where, policy, cache_rows, depth):
    cached = make(SPECS, optimizer="adagrad", cache_rows=cache_rows, cache_policy=policy, **where)
    plain = make(SPECS, optimizer="adagrad")
    assert is_mapped(where["storage"]) == where["mmap"]
    batches = [large_batch() for _ in range(14)]
    expected = [train(plain, *batch) for batch in batches]
    before = plain_calls()
    for batch in batches[:depth]:
        cached.prefetch(*batch)
    for index, batch in enumerate(batches):
        for coming in batches[index + depth :][: min(depth, 1)]:
            cached.prefetch(*coming)
        assert torch.equal(train(cached, *batch), expected[index])
    cached.flush()
    assert plain_calls() - before < 50
    assert cached.cache_stats()["evictions"] > 3000
    assert_same_state(cached, plain)


def test_ids_that_change_after_their_prefetch_are_found_anew(where):
    cached, plain = make(SPECS, cache_rows=5000, **where), make(SPECS)
    indices, offsets = large_batch()
    for changed in (indices, offsets):
        cached.prefetch(indices, offsets)
        changed[150] += 1
        assert_identical(train(cached, indices, offsets), train(plain, indices, offsets))
    assert_same_state(cached, plain)


def test_every_bit_of_a_row_and_of_the_commit_is_checked(tmp_path):
    options = {"specs": [(3, 1)], "optimizer": "adagrad", "dtype": torch.float16}
    module = make(**options, storage=tmp_path)
    # A weight, its padding, its state and the checksum.
    for bit in range(12 * 8, 24 * 8):
        flip(tmp_path / "rows.bin", bit)
        with pytest.raises(RuntimeError, match=r'rows.bin" is damaged: row 1 of table 0'):
            module.state_dict()
        flip(tmp_path / "rows.bin", bit)
    module.close()
    for bit in range(8 * (tmp_path / "commit.bin").stat().st_size):
        flip(tmp_path / "commit.bin", bit)
        with pytest.raises(RuntimeError, match=r'commit.bin" is damaged'):
            make(**options, storage=tmp_path)
        flip(tmp_path / "commit.bin", bit)
    assert_same_state(make(**options, seed=1, storage=tmp_path), make(**options))


@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("damage", ["flipped", "zeroed", "misplaced"])
def test_a_damaged_row_stops_only_its_own_lookups_until_it_is_loaded(where, prefetches, damage):
    module, plain = make(SPECS, cache_rows=2000, **where), make(SPECS)
    with (where["storage"] / "rows.bin").open("r+b") as file:
        other, own = (os.pread(file.fileno(), STORED_BYTES, row * STORED_BYTES) for row in (6, 7))
        flipped = bytes([own[0] ^ 1]) + own[1:]
        written = {"flipped": flipped, "zeroed": bytes(STORED_BYTES), "misplaced": other}[damage]
        os.pwrite(file.fileno(), written, 7 * STORED_BYTES)
    bad, good = as_batch(range(600), [1]), as_batch(range(8, 900), [7])
    for _ in range(2):
        if prefetches:
            module.prefetch(*bad)
        with pytest.raises(RuntimeError, match="row 7 of table 0 does not match its checksum"):
            module(*bad)
        assert_identical(train(module, *good), train(plain, *good))
        module.flush()
    module.load_state_dict(plain.state_dict())
    assert_identical(train(module, *bad), train(plain, *bad))
    assert_same_state(module, plain)


def test_a_file_that_fails_under_its_mapping_raises_and_loses_nothing(tmp_path):
    module, plain = make(SPECS, storage=tmp_path, cache_rows=3400, mmap=True), make(SPECS)
    batches = [large_batch() for _ in range(8)]
    for batch in batches[:-1]:
        module.prefetch(*batch)
        assert_identical(train(module, *batch), train(plain, *batch))
    module.flush()
    whole = (tmp_path / "rows.bin").read_bytes()
    os.truncate(tmp_path / "rows.bin", 0)
    module.prefetch(*batches[-1])
    with pytest.raises(RuntimeError, match="is damaged: it ends early"):
        module(*batches[-1])
    (tmp_path / "rows.bin").write_bytes(whole)
    assert_identical(train(module, *batches[-1]), train(plain, *batches[-1]))
    assert_same_state(module, plain)


def test_the_fault_of_another_mapping_still_ends_the_process(tmp_path):
    script = f"""if True:
        import faulthandler, mmap, resource, tempfile, torch, torch_kiln
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        Tables = torch_kiln.embeddings.TableBatchedEmbeddingBags
        tables = Tables([(900, 4)], storage={str(tmp_path)!r}, mmap=True)
        tables(torch.arange(900), torch.arange(901))
        faulthandler.enable()
        tables(torch.arange(900), torch.arange(901))
        file = tempfile.TemporaryFile()
        file.truncate(1)
        mapping = mmap.mmap(file.fileno(), 1)
        file.truncate(0)
        mapping[0]
    """
    result = run_python("-c", script)
    assert result.returncode == -7
    assert result.stderr.count("Fatal Python error: Bus error") == 1


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_file_is_mapped_if_it_fits_the_control_group(tmp_path, monkeypatch, membership, file):
    monkeypatch.setattr(_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(_memory, "_GROUPS", tmp_path)
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{membership}\n")
    (tmp_path / file).parent.mkdir()
    for limit, expected in [("max", True), ("9000000", True), ("1000000", False)]:
        (tmp_path / file).write_text(f"{limit}\n")
        module = make(SPECS, storage=tmp_path / "tables")
        assert is_mapped(tmp_path / "tables") == expected
        module.close()
