"""The manual's table, and the small helpers."""

import re
import sys
import unittest.mock
from pathlib import Path

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.utils.utils as xu
from torch_xla.test import test_utils
from torch_xla.utils.checkpoint_tagger import CheckpointTagger

from scripts import xla_names
from tests.support import count


def test_the_manuals_table_is_true():
    page = xla_names.PAGE.read_text()
    names = xla_names.names_in_table(page)
    assert sum(map(len, names.values())) > 400
    assert xla_names.rewritten(page, names) == page, "run scripts/xla_names.py"


def test_a_refused_name_serves_as_a_class_until_it_is_called():
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as Sharded

    class Mine(Sharded):
        pass

    assert not isinstance(1, Sharded | None)
    for call in (Mine, torch_xla.core.xla_builder.Op.tuple, torch_xla._XLAC._get_xla_tensors_hlo):
        with pytest.raises(NotImplementedError, match="no counterpart in Kiln, which"):
            call()


def test_bad_counts_of_replicas(monkeypatch):
    with pytest.raises(ValueError, match="nprocs"):
        xmp.spawn(print, nprocs=0)
    monkeypatch.setenv("CPU_NUM_DEVICES", "two")
    with pytest.raises(ValueError, match="CPU_NUM_DEVICES"):
        torch_xla.launch(print)
    seen = []
    torch_xla.launch(seen.append, debug_single_process=True)
    assert seen == [0]


def test_collectives_of_one_replica(device):
    x = torch.arange(4.0).to(device)
    results = [
        xm.all_gather(x),
        xm.all_to_all(x, 0, 0, 1),
        xm.reduce_scatter("sum", x, 1, 0, 1),
        xm.collective_permute(x, [[0, 0]]),
    ]
    assert all(each.equal(x) and each is not x for each in results)
    assert not torch.distributed.is_initialized()


def test_private_calls_and_metrics(device):
    x = torch.arange(3.0, device=device).flip(0).sort().values
    torch_xla._XLAC._xla_sync_multi([x], devices=[], wait=True)
    assert count("ExecuteComputation") == 1
    assert met.executed_fallback_ops() == ["aten::sort"]
    assert met.short_metrics_report(["ExecuteComputation"]) == "Counter: ExecuteComputation: 1\n"
    assert torch.ones(1, device=torch_xla._XLAC._xla_get_default_device()).device == device
    assert xm.xla_real_devices() == xm.xla_replication_devices() == ["CPU:0"]


def test_the_text_of_pending_work(device):
    x = torch.arange(3.0).to(device)
    for _ in range(2):
        y = x.sinh().sort().values
        first, second = torch_xla._XLAC._get_xla_tensors_text([y]).splitlines()
        assert re.fullmatch(r"%0 = \w+::sinh\(\)  # aten::sinh", first)
        assert second == "%1 = aten::sort.stable(%0)  # aten::sort.stable"
    assert torch_xla._XLAC._get_xla_tensors_text([y]) == ""


def test_progress_lines_and_summaries(device, capsys):
    writer = unittest.mock.Mock()
    test_utils.print_training_update(device, 2, torch.tensor(0.5), 3, 4, summary_writer=writer)
    test_utils.print_test_update(device, 99.123, epoch=1)
    assert re.sub(r" Time=\d\d:\d\d:\d\d", "", capsys.readouterr().out).splitlines() == [
        "| Training Device=kiln:0/0 Step=2 Loss=0.50000 Rate=3.00 GlobalRate=4.00",
        "| Test Device=kiln:0/0 Epoch=1 Accuracy=99.12",
    ]
    torch_xla.sync()
    test_utils.write_to_summary(writer, 7, {"accuracy": 1}, write_xla_metrics=True)
    written = {call.args for call in writer.add_scalar.call_args_list}
    assert {("examples/sec", 3, None), ("accuracy", 1, 7), ("MarkStep", 1, 7)} <= written
    assert test_utils.get_summary_writer(None) is None


def test_utilities(monkeypatch):
    samples = xu.SampleGenerator("x", 2)
    assert (len(samples), [*samples, *samples], samples.next()) == (2, ["x"] * 4, "x")
    ((data, target),) = xu.FnDataGenerator(torch.sum, 2, torch.ones, [3])
    assert (data.shape, target) == ((2, 3), 6)
    monkeypatch.setenv("FLAG", "0")
    assert [xu.getenv_as("FLAG", bool, True), xu.check_env_flag("FLAG")] == [False, False]
    assert xu.getenv_as("NO_SUCH_FLAG", int, 5) == 5
    nested = [[1, 2, 3], (4, 5, 6)]
    assert (xu.shape(nested), xu.flatten_nested_tuple(nested)) == ([2, 3], (1, 2, 3, 4, 5, 6))
    assert xu.parallel_work(2, pow, [2, 3], [3, 2]) == [8, 9]
    assert len(set(xu.get_free_tcp_ports(3))) == 3
    lines = []
    assert xu.timed(lambda: 1, "took ", lines.append) == 1
    assert re.fullmatch(r"took [\d.]+ms", *lines)
    folder = xu.TmpFolder()
    path = Path(folder.name)
    assert path.is_dir()
    del folder
    assert not path.exists()


def test_cleaners_and_lazy_properties():
    calls = []
    cleaner, lazy = xu.Cleaner(lambda: calls.append("cleaned")), xu.LazyProperty(calls.copy)
    assert calls == []
    del cleaner
    assert (lazy.value, lazy.value is lazy.value) == (["cleaned"], True)


def test_a_test_in_a_process_of_its_own():
    assert test_utils.mp_test(sys.exit)(3) == 3
    with pytest.raises(AssertionError, match="status 2"):
        test_utils.mp_test(lambda case: sys.exit(2))(unittest.TestCase())


def test_a_checkpoint_goes_with_its_last_tag():
    removed = []
    tagger = CheckpointTagger.load_from_json('{"best": "a", "last": "a"}', removed.append)
    tagger.tag("last", "b")
    assert removed == []
    tagger.tag("best", "b")
    assert (removed, tagger.save_to_json()) == (["a"], '{"best": "b", "last": "b"}')
