import os
import resource
import signal
import stat
import subprocess
import sys
import warnings

import pytest
import torch

from tests.support import check, count, run_script
from torch_kiln import _cli, metrics, runtime

KERNELS = 3
WORK = """
import torch, torch_kiln
from torch_kiln.metrics import counter_value
x = torch.linspace(0, 1, 50).view(5, 10)
for function in (torch.exp, lambda x: x.softmax(1), lambda x: x.sum(0)):
    torch.testing.assert_close(function(x.to(torch_kiln.device())).cpu(), function(x))
print(counter_value("KernelCompile"), counter_value("PersistentCacheHit"))
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "a cache é"
    runtime.initialize_cache(folder)
    yield folder
    runtime.initialize_cache(None)


def entries(folder):
    return sorted(folder.glob("kernels-*/*"))


def work(*, warns=False):
    """From empty memory: the kernels that were compiled, and those that came from disk."""
    runtime.clear_cache()
    metrics.clear_all()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for function in (torch.exp, lambda x: x.softmax(1), lambda x: x.sum(0)):
            check(function, torch.randn(5, 10))
    assert ["disk cache cannot be used" in str(each.message) for each in caught] == [True] * warns
    return count("KernelCompile"), count("PersistentCacheHit")


def test_look_up_goes_to_memory_and_then_to_disk(folder):
    assert work() == (KERNELS, 0)
    assert count("PersistentCacheMiss") == len(entries(folder)) == KERNELS
    assert work() == (0, KERNELS)
    assert runtime.get_num_cached_compilation_graph() == KERNELS
    check(torch.exp, torch.randn(7))
    assert count("PersistentCacheHit") == KERNELS
    runtime.clear_cache()
    assert runtime.get_num_cached_compilation_graph() == 0


def test_it_is_on_by_default_and_a_second_process_compiles_nothing(tmp_path):
    environment = {"KILN_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path}
    assert run_script(WORK, **environment).stdout.split() == [str(KERNELS), "None"]
    assert run_script(WORK, **environment).stdout.split() == ["None", str(KERNELS)]
    assert len(entries(tmp_path / "torch_kiln")) == KERNELS
    # Another instruction set has its own entries.
    assert run_script(WORK, **environment, KILN_MAX_ISA="baseline").stdout.split()[1] == "None"


def test_it_can_be_moved_read_only_or_off(folder, tmp_path):
    work()
    entries(folder)[0].unlink()
    runtime.initialize_cache(folder, readonly=True)
    assert work() == work() == (1, KERNELS - 1)
    runtime.initialize_cache(None)
    assert work() == (KERNELS, 0)
    assert count("PersistentCacheMiss") == 0
    runtime.initialize_cache(str(tmp_path / "other"))
    assert work() == (KERNELS, 0)
    assert len(entries(tmp_path / "other")) == KERNELS


@pytest.mark.parametrize("path", ["", "a\0b"])
def test_a_name_that_is_no_folders_is_refused(path):
    with pytest.raises(ValueError, match="name of a folder"):
        runtime.initialize_cache(path)


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGE = {
    "empty": lambda data, other: b"",
    "truncated": lambda data, other: data[:-1],
    "extended": lambda data, other: data + b"\0" * 2**23,
    "checksum": lambda data, other: flip(data, 3),
    "key": lambda data, other: flip(data, 60),
    "code": lambda data, other: flip(data, len(data) - 900),
    "another kernel's": lambda data, other: other,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(kind, folder):
    work()
    first, second, _ = entries(folder)
    first.write_bytes(DAMAGE[kind](first.read_bytes(), second.read_bytes()))
    assert work() == (1, KERNELS - 1)
    assert work() == (0, KERNELS)


def test_entries_are_private(folder):
    work()
    for path in (entries(folder)[0], entries(folder)[0].parent):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    work()
    entries(folder)[0].parent.chmod(0o777)
    assert work(warns=True) == (KERNELS, 0)


def test_a_folder_that_cannot_be_made_warns_once(folder):
    folder.write_text("a file is in the way")
    assert work(warns=True) == work() == (KERNELS, 0)


@pytest.mark.usefixtures("folder")
def test_a_read_only_file_system_warns_once():
    runtime.initialize_cache("/proc/kiln")
    assert work(warns=True) == (KERNELS, 0)


def test_a_full_disk_warns_once_and_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        outcome = work(warns=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome == (KERNELS, 0)
    assert entries(folder) == []


def test_a_kill_in_mid_write_leaves_no_entry(folder, capsys):
    dies = (
        "import resource, signal, torch, torch_kiln;"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    )
    environment = os.environ | {"KILN_CACHE_DIR": str(folder)}
    killed = subprocess.run([sys.executable, "-B", "-c", dies + WORK], env=environment, check=False)
    assert killed.returncode == -signal.SIGXFSZ
    assert [path.stat().st_size for path in entries(folder)] == [100]
    assert work() == (KERNELS, 0)
    _cli.main(["cache", "clear"])
    assert entries(folder) == []


def test_eight_processes_write_at_once(folder):
    result = run_script(
        f"""
        import multiprocessing
        forks = multiprocessing.get_context("fork")
        start = forks.Barrier(8)
        torch_kiln.device()
        def work():
            start.wait()
            exec({WORK!r}, {{}})
        processes = [forks.Process(target=work) for _ in range(8)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0
        """,
        KILN_CACHE_DIR=folder,
    )
    assert result.stderr == ""
    assert len(entries(folder)) == KERNELS
    assert work() == (0, KERNELS)


def test_the_oldest_entries_make_room(folder):
    work()
    subfolder = entries(folder)[0].parent
    for age in range(20):
        path = subfolder / f"{age:040x}.kernel"
        path.touch()
        os.truncate(path, 10 * 2**20)
        os.utime(path, (0, 1000 - age))
    runtime.initialize_cache(folder)
    check(torch.erf, torch.randn(3))
    assert sum(path.stat().st_size for path in entries(folder)) < 128 * 2**20
    assert (subfolder / f"{0:040x}.kernel").exists()
    assert work() == (0, KERNELS)


def test_the_command_touches_only_kilns_files(folder, capsys):
    work()
    subfolder = entries(folder)[0].parent
    foreign = [folder / "notes.txt", folder / f"{0:040x}.kernel", subfolder / "mine.kernel"]
    for path in foreign:
        path.write_text("keep")
    _cli.main(["cache", "info"])
    assert capsys.readouterr().out == f"{folder}: 3 kernels, 0.0 MiB of at most 128 MiB\n"
    _cli.main(["cache", "clear"])
    assert capsys.readouterr().out == f"{folder}: removed 3 kernels, 0.0 MiB\n"
    assert sorted(path for path in folder.rglob("*") if path.is_file()) == sorted(foreign)
