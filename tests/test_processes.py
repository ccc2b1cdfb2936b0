"""Kiln tensors in a data loader's workers, and in other processes."""

import pytest
import torch
from torch import multiprocessing
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from tests.support import assert_identical


class Lookups(Dataset):
    def __init__(self, table, ids):
        self.device, self.table, self.ids = table.device, table, ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        row = self.table[self.ids[index : index + 1]]
        return {"row": row * 2, "made": torch.full((1,), index, device=self.device), "id": index}


class Rows(IterableDataset):
    def __init__(self, table):
        self.table = table

    def __iter__(self):
        return iter(self.table)


def load(dataset, **options):
    return DataLoader(dataset, timeout=120, **({"num_workers": 2} | options))


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_load_from_pending_tensors_for_several_epochs(method, workers, device):
    table, ids = torch.randn(9, 3), torch.randperm(9)
    loader = load(
        Lookups(table.to(device) + 1, ids.to(device)),
        batch_size=4,
        num_workers=workers,
        multiprocessing_context=method,
        persistent_workers=True,
        pin_memory=True,
    )
    expected = list(DataLoader(Lookups(table + 1, ids), 4))
    for _ in range(2):
        batches = list(loader)
        assert_identical(batches, expected)
        assert (batches[0]["row"].device, batches[0]["id"].is_pinned()) == (device, True)


def test_a_sample_does_not_bring_the_whole_data_set(device):
    table = torch.randn(6, 5)
    rows = list(load(Rows(table.to(device)), batch_size=None, num_workers=1))
    assert_identical(rows, list(table))
    assert rows[0].untyped_storage().nbytes() == rows[0].nbytes


def test_tensors_of_both_devices_and_empty_ones(device):
    tensors = torch.randn(4, 2), torch.arange(4), torch.ones(4, 0)
    mine = TensorDataset(tensors[0].to(device), tensors[1], tensors[2].to(device))
    expected = list(DataLoader(TensorDataset(*tensors), 2))
    assert_identical(list(load(mine, batch_size=2)), expected)
    assert_identical(list(DataLoader(mine, 2, pin_memory=True)), expected)


def test_an_error_in_a_workers_data_reaches_the_loop(device):
    dataset = Lookups(torch.ones(3, 2, device=device), torch.tensor([0, 7, 1]).to(device))
    batches = iter(load(dataset, num_workers=1))
    next(batches)
    with pytest.raises(IndexError, match="DataLoader worker"):
        next(batches)
    assert next(batches)["id"] == 2


def _add_one_to_each(connection, inherited):
    torch.set_num_threads(1)
    shared, view, copied = connection.recv()
    for each in (shared, view, copied, inherited):
        each.add_(1)
    connection.send(shared)
    connection.recv()


def test_shared_memory_is_shared_and_the_rest_is_copied(device):
    shared, inherited, copied = (torch.zeros(3, device=device) + 1 for _ in range(3))
    for each in (shared, inherited):
        each.share_memory_()
    assert (shared[1:].is_shared(), copied.is_shared()) == (True, False)
    mine, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=_add_one_to_each, args=(theirs, inherited), daemon=True
    )
    child.start()
    before = shared * 1
    mine.send((shared, shared[1:], copied))
    assert mine.poll(120)
    returned = mine.recv()
    mine.send(None)
    child.join()
    values = [each.tolist() for each in (before, shared, inherited, copied)]
    assert values == [[1, 1, 1], [2, 3, 3], [2, 2, 2], [1, 1, 1]]
    assert returned.untyped_storage() is shared.untyped_storage()
