"""What a folder promises: its format, one writer, kills, a full disk, and bounded memory."""

import contextlib
import ctypes
import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.embeddings.reference import as_batch, assert_same_state, make, random_batch, train
from tests.support import assert_identical, run_script

ROOT = Path(__file__).parents[2]
SPECS = [(50, 7), (20, 2)]
FILES = ["commit.bin", "rows.bin", "tables.json"]
# Of the stored folders `format_1_trained` and `format_2`.
TRAINED = {"specs": [(300, 3), (40, 5)], "optimizer": "adam", "dtype": torch.float16}


def trained_state():
    with np.load(Path(__file__).with_name("format_1_trained.npz")) as arrays:
        return {key: torch.tensor(array) for key, array in arrays.items()}


def batch_number(step, size=1):
    return random_batch(random.Random(step), [50 * size, 20 * size], 6 * size)


def run_steps(module, steps, size=1):
    for step in steps:
        train(module, *batch_number(step, size))
    return module


@contextlib.contextmanager
def full_disk(size=0):
    """A write past `size` fails, as any does on a full disk. Python ignores the signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_folder_of_format_1_opens(tmp_path):
    """Never write this folder again: it stands for those that users have.

    Weight j of row i started as i + j/4, and 10 more in the second table. Row 1 of each table then
    took a flushed step with a gradient of 2, and row 2 one that was written but never flushed.
    """
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy")
    options = {"optimizer": "rowwise_adagrad", "dtype": torch.float16, "storage": folder}
    state = make([(9, 3), (4, 2)], **options).state_dict()
    for table, (rows, dim) in enumerate([(9, 3), (4, 2)]):
        stepped = (torch.arange(rows) == 1).float()
        weight = (10 * table + torch.arange(rows) - stepped / 2)[:, None] + torch.arange(dim) / 4
        assert_identical(state[f"tables.{table}.weight"], weight.half())
        assert_identical(state[f"tables.{table}.sum"], 4 * stepped)
    assert (state["step"], state["seed"]) == (1, 12345)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_folder_that_commit_1eb82ba_trained_opens_whole_and_stays_format_1(tmp_path, mmap):
    """Never write these files again either. That commit took six steps with three flushes, saved
    its state dict, took three more steps whose rows reached the file, and was killed."""
    original = Path(__file__).with_name("format_1_trained")
    folder = shutil.copytree(original, tmp_path / "copy")
    saved = trained_state()
    module, plain = make(**TRAINED, storage=folder, mmap=mmap), make(**TRAINED)
    assert_identical(dict(module.state_dict()), saved)
    plain.load_state_dict(saved)
    for each in (module, plain):
        train(each, *as_batch(range(300), range(40)))
    module.close()
    assert_same_state(make(**TRAINED, storage=folder), plain)
    for name in FILES:
        assert (folder / name).stat().st_size == (original / name).stat().st_size
    assert (folder / "tables.json").read_bytes() == (original / "tables.json").read_bytes()


@pytest.mark.parametrize("mmap", [False, True])
def test_a_folder_of_format_1_gets_checksums_in_a_new_folder(tmp_path, mmap):
    original = Path(__file__).with_name("format_1_trained")
    old = make(**TRAINED, storage=shutil.copytree(original, tmp_path / "old"), mmap=mmap)
    new = make(**TRAINED, seed=1, storage=tmp_path / "new", mmap=mmap)
    new.load_state_dict(old.state_dict())
    old.close(), new.close()
    for name in FILES:
        assert (tmp_path / "old" / name).read_bytes() == (original / name).read_bytes()
    assert json.loads((tmp_path / "new/tables.json").read_text())["format"] == 2
    assert_identical(dict(make(**TRAINED, storage=tmp_path / "new").state_dict()), trained_state())


def test_a_folder_of_format_2_opens_whole(tmp_path):
    """Never write this folder again. It is `format_1_trained`, moved to format 2 by the commit that
    added that format. Three more steps then reached the file, and the process was killed."""
    folder = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "copy")
    assert_identical(dict(make(**TRAINED, storage=folder).state_dict()), trained_state())


def digest(data, seed=0):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    function.restype = ctypes.c_uint64
    return function(data, ctypes.c_size_t(len(data)), ctypes.c_uint64(seed))


def test_the_files_are_as_documented(tmp_path):
    module = make(SPECS, optimizer="adam", dtype=torch.float16, storage=tmp_path)
    state = run_steps(module, range(2)).state_dict()
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES
    assert json.loads((tmp_path / "tables.json").read_text()) == {
        "format": 2,
        "specs": [[50, 7], [20, 2]],
        "dtype": "float16",
        "optimizer": "adam",
    }
    commit = (tmp_path / "commit.bin").read_bytes()
    assert np.frombuffer(commit[:16], "<i8").tolist() == [2, state["seed"]]
    bits = np.unpackbits(np.frombuffer(commit[16:-8], np.uint8), bitorder="little")
    assert int.from_bytes(commit[-8:], "little") == digest(commit[16:-8], seed=digest(commit[:16]))
    numbers = itertools.count()
    halves = np.fromfile(tmp_path / "rows.bin", np.uint8).reshape(2, -1)
    for table, (rows, dim) in enumerate(SPECS):
        fields = [("weight", "<f2", dim), ("exp_avg", "<f4", dim), ("exp_avg_sq", "<f4", dim)]
        record = np.dtype([*fields, ("checksum", "<u4")], align=True)
        first, second = (half[: rows * record.itemsize].view(record) for half in halves)
        records = np.where(bits[:rows], second, first)
        raw = [half.view(np.uint8).reshape(rows, -1) for half in (second, first)]
        for data in map(bytes, np.where(bits[:rows, None], *raw)):
            checksum = int.from_bytes(data[-4:], "little")
            assert checksum == (digest(data[:-4]) + next(numbers)) % 2**32
        for name in record.names[:-1]:
            assert np.array_equal(records[name], state[f"tables.{table}.{name}"])
        halves, bits = halves[:, rows * record.itemsize :], bits[rows:]
    assert halves.size == 0


def test_dropping_the_module_flushes_and_unlocks(tmp_path):
    run_steps(make(SPECS, storage=tmp_path, cache_rows=99), range(3))
    assert_same_state(make(SPECS, seed=1, storage=tmp_path), run_steps(make(SPECS), range(3)))


def test_closed_tables_say_so(tmp_path):
    module = make(SPECS, storage=tmp_path)
    module.close()
    module.close()
    for call in (module.state_dict, lambda: module(*batch_number(0))):
        with pytest.raises(RuntimeError, match="have been closed"):
            call()


def test_a_second_writer_is_refused(tmp_path):
    first = make(SPECS, storage=tmp_path / "tables")
    (tmp_path / "link").symlink_to("tables")
    for name in ("tables", "link"):
        with pytest.raises(RuntimeError, match="is in use"):
            make(SPECS, storage=tmp_path / name)
    assert_same_state(run_steps(first, range(2)), run_steps(make(SPECS), range(2)))


def test_a_forked_child_neither_writes_nor_keeps_the_lock_and_exit_flushes(tmp_path):
    run_script(f"""
        import glob, os, sys, pytest
        folder = {str(tmp_path)!r}
        tables = torch_kiln.embeddings.TableBatchedEmbeddingBags([(3, 1)], storage=folder)
        batch = torch.arange(2), torch.arange(3)
        tables(*batch).sum().backward()

        def holds_lock():
            files = filter(os.path.exists, glob.glob("/proc/self/fdinfo/*"))
            return any("FLOCK" in open(file).read() for file in files)

        if os.fork() == 0:
            with pytest.raises(RuntimeError, match="forked process"):
                tables(*batch)
            assert not holds_lock()
            del tables
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert holds_lock()
    """)
    assert make([(3, 1)], storage=tmp_path).state_dict()["step"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"specs": [(50, 7)]}, r"specs=\[\[50, 7\], \[20, 2\]\], not \[\[50, 7\]\]"),
        ({"optimizer": "adam"}, "optimizer='sgd', not 'adam'"),
        ({"dtype": torch.bfloat16}, "dtype='float32', not 'bfloat16'"),
    ],
)
def test_other_tables_are_refused(tmp_path, options, message):
    make(SPECS, storage=tmp_path).close()
    with pytest.raises(ValueError, match=message):
        make(**{"specs": SPECS, "storage": tmp_path} | options)
    assert_same_state(make(SPECS, seed=1, storage=tmp_path), make(SPECS))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tables.json", b'{"format": 3}', "has format 3, and this release of Kiln reads formats 1"),
        ("tables.json", b"{", "tables.json is damaged"),
        ("tables.json", b"[]", "names no format"),
        ("tables.json", None, "has rows.bin but no tables.json"),
        ("rows.bin", b"short", 'rows.bin" is damaged: it has 5 bytes'),
        ("rows.bin", None, "cannot open .*rows.bin"),
        ("commit.bin", b"", 'commit.bin" is damaged'),
        ("commit.bin", None, "cannot open .*commit.bin"),
    ],
)
def test_a_damaged_folder_is_refused_and_left_alone(tmp_path, name, content, message):
    make(SPECS, storage=tmp_path).close()
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises((ValueError, RuntimeError), match=message):
        make(SPECS, storage=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_folder_whose_making_was_killed_is_made_again(tmp_path):
    for name in ("tables.json.new", "rows.bin", "commit.bin"):
        (tmp_path / name).write_text("half")
    assert_same_state(make(SPECS, storage=tmp_path), make(SPECS))
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES


def killable(size, **options):
    return make([(rows * size, dim) for rows, dim in SPECS], optimizer="adam", **options)


TRAINER = """
import itertools, sys
from tests.embeddings.test_folder import *
for folder in sys.stdin:
    if os.fork() == 0:
        size = int(Path(folder.strip()).name)
        module = killable(size, storage=folder.strip(), cache_rows=15 * size, mmap=True)
        for step in itertools.count(int(module.state_dict()["step"]), 5):
            os.write(1, f"{os.getpid()} {step}\\n".encode())
            module.prefetch(*batch_number(step, size))
            run_steps(module, range(step, step + 5), size).flush()
    os.wait()
    os.write(1, b"ended\\n")
"""


def kill_and_check(trainer, folder, size, times):
    rng = random.Random(0)
    expected, done = killable(size), 0
    for _ in range(times):
        print(folder, file=trainer.stdin, flush=True)
        child, flushed = map(int, trainer.stdout.readline().split())
        try:
            child, flushed = map(int, trainer.stdout.readline().split())
            with pytest.raises(RuntimeError, match="is in use"):
                killable(size, storage=folder)
            time.sleep(rng.uniform(0, 0.02))
        finally:
            os.kill(child, signal.SIGKILL)
        for line in iter(trainer.stdout.readline, "ended\n"):
            flushed = int(line.split()[1])

        with contextlib.closing(killable(size, storage=folder)) as module:
            step = int(module.state_dict()["step"])
            assert step in (flushed, flushed + 5)
            assert_same_state(module, run_steps(expected, range(done, step), size))
            done = step
    assert done >= 5 * times


def test_after_a_kill_the_folder_is_exactly_a_flush(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TRAINER], cwd=ROOT, **pipes) as trainer:
        # Only the larger batches go through the mapping.
        for size, times in [(1, 15), (30, 8)]:
            kill_and_check(trainer, tmp_path / str(size), size, times)


def test_making_tables_on_a_full_disk_raises_and_leaves_nothing(tmp_path):
    with pytest.raises(RuntimeError, match=r"cannot reserve .*rows\.bin"), full_disk(500):
        make(SPECS, storage=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cache_rows", [0, 15, 99])
@pytest.mark.parametrize("size", [0, 2000])
def test_a_full_disk_raises_and_loses_nothing(tmp_path, cache_rows, size):
    module = make(SPECS, storage=tmp_path / "tables", cache_rows=cache_rows)
    done = 0

    def go_on():
        nonlocal done
        while done < 8:
            module.prefetch(*batch_number(done))
            run_steps(module, [done])
            done += 1
        module.flush()

    for call in (go_on, module.state_dict, module.close):
        with pytest.raises(RuntimeError, match=r"cannot write .*rows\.bin"), full_disk(size):
            call()
    copy = shutil.copytree(tmp_path / "tables", tmp_path / "copy")
    assert_same_state(make(SPECS, seed=1, storage=copy), make(SPECS))
    go_on()
    assert_same_state(module, run_steps(make(SPECS), range(8)))


def test_a_state_dict_that_does_not_fit_on_the_disk_raises(tmp_path):
    module = make(SPECS, storage=tmp_path)
    with pytest.raises(OSError, match="File too large"), full_disk(100):
        module.state_dict()
    assert module(*as_batch([1], [2])).all()


def test_tables_four_times_a_memory_cap_train_and_checkpoint(tmp_path):
    run_script(
        f"""
        import mmap, re, resource, pytest
        from pathlib import Path
        from torch_kiln.embeddings import TableBatchedEmbeddingBags as Tables

        def status(name):
            text = Path("/proc/self/status").read_text()
            return 1024 * int(re.search(name + r":\\s*(\\d+)", text)[1])

        def run(folder, rows):
            options = dict(optimizer="rowwise_adagrad", lr=1, cache_rows=10_000)
            tables = Tables([(rows, 128)] * 2, storage=folder / "tables", **options)
            offsets = torch.arange(0, 4001, 10)
            for _ in range(10):
                ids = torch.randint(rows, (4000,))
                tables.prefetch(ids, offsets)
                tables(ids, offsets).sum().backward()
            state = tables.state_dict()
            peak = status("VmHWM")
            torch.save(state, folder / "checkpoint.pt")
            trained = tables(ids, offsets)
            trained.sum().backward()
            with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
                tables.load_state_dict(torch.load(folder / "checkpoint.pt", mmap=True))
            assert torch.equal(tables(ids, offsets), trained) and trained.max() < -5
            return peak, tables.cache_stats()["evictions"]

        folder = Path({str(tmp_path)!r})
        # Loads all the code, and starts the threads.
        run(folder / "small", 1000)
        cap = 48 * 2**20
        rows = 4 * cap // (2 * 128 * 4)
        resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + cap,) * 2)
        with pytest.raises(torch.OutOfMemoryError):
            Tables([(rows, 128)] * 2)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        peak, evictions = run(folder / "large", rows)
        assert peak - before < cap and evictions > 10_000, (peak - before, evictions)
        """,
        OMP_NUM_THREADS=2,
    )
    shutil.rmtree(tmp_path / "large")
