"""Closures and loaders. Events decide the order of the threads; no test relies on a delay."""

import dataclasses
import itertools
import threading

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.data_parallel as dp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu

from tests.support import count

PATIENCE = 60


def loader_threads():
    return [each for each in threading.enumerate() if each.name.startswith("loader")]


def test_async_closures_run_in_order_while_the_loop_goes_on(device):
    may_start, seen = threading.Event(), []
    xm.add_step_closure(may_start.wait, (PATIENCE,), run_async=True)
    for step in range(5):
        value = torch.ones((), device=device) * step
        xm.add_step_closure(lambda value: seen.append(value.item()), (value,), run_async=True)
        torch_xla.sync()
    assert seen == []
    may_start.set()
    xm.wait_device_ops()
    assert seen == [0, 1, 2, 3, 4]


def test_an_async_closures_error_reaches_the_loop_once_and_no_closure_is_lost():
    failed, seen = threading.Event(), []

    def loop():
        xm.add_step_closure(lambda: 1 / 0, run_async=True)
        xm.add_step_closure(failed.set, run_async=True)
        torch_xla.sync()
        assert failed.wait(PATIENCE)

    loop()
    xm.add_step_closure(seen.append, (1,))
    with pytest.raises(RuntimeError, match="asynchronous step closure") as caught:
        torch_xla.sync()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    torch_xla.sync()
    assert seen == [1]


def test_the_backlog_of_closures_is_bounded_and_a_closure_may_sync():
    done = []
    for step in range(300):
        xm.add_step_closure(lambda: done.append(xm.wait_device_ops()), run_async=True)
        torch_xla.sync()
        assert len(done) >= step - 100
    xm.wait_device_ops()
    assert len(done) == 300


def test_a_closure_runs_before_the_next_step_writes(device):
    x, seen = torch.zeros((), device=device), []
    xm.add_step_closure(lambda: seen.append(x.item()))
    with torch_xla.compile(full_graph=True):
        x += 1
    assert seen == [0]


def test_a_loader_is_ahead_by_its_depth_and_stops_when_it_is_dropped(device):
    loaded, is_ahead = [], threading.Event()

    def batches():
        buffer = torch.zeros(2)
        for index in itertools.count():
            loaded.append(index)
            if index == 3:
                is_ahead.set()
            yield buffer.fill_(index)

    iterator = iter(pl.MpDeviceLoader(batches(), device, device_prefetch_size=3))
    first = next(iterator)
    assert is_ahead.wait(PATIENCE)
    assert loaded == [0, 1, 2, 3]
    assert [each[0].item() for each in (first, next(iterator), iterator.next())] == [0, 1, 2]
    del iterator
    assert loader_threads() == []
    assert len(loaded) <= 6


@pytest.mark.parametrize("depth", [0, 1, 8])
def test_a_loaders_error_comes_after_its_good_batches(device, depth):
    seen = []
    batches = (torch.tensor(6 // index) for index in (3, 2, 1, 0))
    with pytest.raises(ZeroDivisionError):
        seen.extend(map(int, pl.MpDeviceLoader(batches, device, device_prefetch_size=depth)))
    assert (seen, loader_threads()) == ([2, 3, 6], [])


def test_loading_ahead_keeps_the_shuffle_and_one_graph(device, empty_caches):
    def epochs(wrap):
        torch.manual_seed(0)
        loader = wrap(torch.utils.data.DataLoader(torch.arange(24.0), 2, shuffle=True))
        return [batch * 2 + torch.rand(()) for _ in range(2) for batch in loader]

    actual = epochs(lambda loader: pl.MpDeviceLoader(loader, device))
    assert (count("MarkStep"), count("ExecuteComputation"), count("UncachedCompile")) == (24, 24, 1)
    assert torch.cat(actual).cpu().equal(torch.cat(epochs(lambda loader: loader)))


@dataclasses.dataclass(frozen=True)
class Batch:
    pair: tuple
    extra: dict


class Wrapped(xu.DataWrapper):
    def __init__(self, tensor):
        self.get_tensors = lambda: [tensor]

    def from_tensors(self, tensors):
        return Wrapped(*tensors)


def test_a_parallel_loader_moves_what_a_batch_holds(device):
    x, names = torch.ones(2), ["a"]
    batch = Batch((x, None), {"same": x, "names": names, "wrapped": Wrapped(x + 1)})
    loader = pl.ParallelLoader(xu.SampleGenerator(batch, 5), ["xla:0"], batches_per_execution=2)
    batches = loader.per_device_loader(device)
    moved = list(batches)
    assert (len(batches), len(moved), count("MarkStep")) == (5, 5, 3)
    (tensor, nothing), extra = moved[0].pair, moved[0].extra
    assert (tensor.device, nothing, batch.pair[0].is_cpu) == (device, None, True)
    assert extra["same"] is tensor
    assert extra["names"] is names
    assert xm.is_xla_tensor(extra["wrapped"].get_tensors()[0])
    assert loader.next_item(device) is None
    assert xm.send_cpu_data_to_device(x, "xla")[0].device == device
    with pytest.raises(ValueError, match="one device"):
        pl.ParallelLoader([], ["xla:0", "xla:1"])
    with pytest.raises(NotImplementedError, match="SPMD"):
        pl.MpDeviceLoader([], device, input_sharding=object())


def test_data_parallel_keeps_its_context(device):
    def loop(model, loader, device, context):
        context.getattr_or("outputs", list).extend(model(x).device for x in loader)
        return context.outputs

    parallel = dp.DataParallel(torch.nn.Linear(2, 1), xm.get_xla_supported_devices())
    parallel(loop, [torch.ones(2)])
    assert parallel(loop, [torch.ones(2)]) == [[device] * 2]
