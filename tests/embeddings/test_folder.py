"""What a folder promises: its format, one writer, kills, a full disk, and bounded memory."""

import contextlib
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


def batch_number(step):
    return random_batch(random.Random(step), [50, 20], 6)


def run_steps(module, steps):
    for step in steps:
        train(module, *batch_number(step))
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


def test_the_files_are_as_documented(tmp_path):
    module = make(SPECS, optimizer="adam", dtype=torch.float16, storage=tmp_path)
    state = run_steps(module, range(2)).state_dict()
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES
    assert json.loads((tmp_path / "tables.json").read_text()) == {
        "format": 1,
        "specs": [[50, 7], [20, 2]],
        "dtype": "float16",
        "optimizer": "adam",
    }
    commit = (tmp_path / "commit.bin").read_bytes()
    assert np.frombuffer(commit[:16], "<i8").tolist() == [2, state["seed"]]
    bits = np.unpackbits(np.frombuffer(commit[16:], np.uint8), bitorder="little")
    halves = np.fromfile(tmp_path / "rows.bin", np.uint8).reshape(2, -1)
    for table, (rows, dim) in enumerate(SPECS):
        fields = [("weight", "<f2", dim), ("exp_avg", "<f4", dim), ("exp_avg_sq", "<f4", dim)]
        record = np.dtype(fields, align=True)
        first, second = (half[: rows * record.itemsize].view(record) for half in halves)
        records = np.where(bits[:rows], second, first)
        for name in record.names:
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
        ("tables.json", b'{"format": 2}', "has format 2, and this release of Kiln reads format 1"),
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


TRAINER = """
import itertools, sys
from tests.embeddings.test_folder import *
for folder in sys.stdin:
    if os.fork() == 0:
        module = make(SPECS, optimizer="adam", storage=folder.strip(), cache_rows=15)
        for step in itertools.count(int(module.state_dict()["step"]), 5):
            os.write(1, f"{os.getpid()} {step}\\n".encode())
            module.prefetch(*batch_number(step))
            run_steps(module, range(step, step + 5)).flush()
    os.wait()
    os.write(1, b"ended\\n")
"""


def test_after_a_kill_the_folder_is_exactly_a_flush(tmp_path):
    rng = random.Random(0)
    expected, done = make(SPECS, optimizer="adam"), 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TRAINER], cwd=ROOT, **pipes) as trainer:
        for _ in range(15):
            print(tmp_path, file=trainer.stdin, flush=True)
            child, flushed = map(int, trainer.stdout.readline().split())
            try:
                child, flushed = map(int, trainer.stdout.readline().split())
                with pytest.raises(RuntimeError, match="is in use"):
                    make(SPECS, optimizer="adam", storage=tmp_path)
                time.sleep(rng.uniform(0, 0.02))
            finally:
                os.kill(child, signal.SIGKILL)
            for line in iter(trainer.stdout.readline, "ended\n"):
                flushed = int(line.split()[1])

            with contextlib.closing(make(SPECS, optimizer="adam", storage=tmp_path)) as module:
                step = int(module.state_dict()["step"])
                assert step in (flushed, flushed + 5)
                assert_same_state(module, run_steps(expected, range(done, step)))
                done = step
    assert done >= 75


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
