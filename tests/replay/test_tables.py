"""Embedding tables keep their state in C++, behind operators that a replay calls in order."""

import pytest
import torch

from tests.replay.twins import CLOSE, WARM_UP, Pair, replays, warned
from tests.support import assert_identical, assert_same, on
from torch_kiln.embeddings import TableBatchedEmbeddingBags


def bags():
    return torch.randint(10, (6,)), torch.tensor([0, 2, 6])


class Tables(Pair):
    def __init__(self, function, device, **options):
        self.both = [TableBatchedEmbeddingBags([(10, 4)], lr=0.1, **options) for _ in range(2)]
        self.both[1].load_state_dict(self.both[0].state_dict())
        self.both[1].to(device)
        calls = (lambda *inputs, tables=each: function(tables, *inputs) for each in self.both)
        super().__init__(*calls, bags, **CLOSE)

    def check_state(self):
        assert_same(self.both[1].state_dict(), self.both[0].state_dict(), **CLOSE)


def train(tables, indices, offsets):
    loss = (tables(indices, offsets) - 1).square().sum()
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adam"])
def test_each_call_updates_them_at_the_present_rate(optimizer, device):
    tables = Tables(train, device, optimizer=optimizer)
    with replays(8 - WARM_UP):
        for turn in range(8):
            for each in tables.both:
                each.lr = 0.1 / (1 + turn // 2)
            tables.run()
    tables.check_state()


def test_a_lookup_sees_a_checkpoint(device):
    tables = Tables(torch.no_grad()(lambda tables, *inputs: tables(*inputs) * 2), device).warm_up()
    for each in tables.both:
        each.load_state_dict({"tables.0.weight": torch.ones(10, 4)}, strict=False)
    with replays(1):
        tables.run()


def test_other_tables_take_their_place(device):
    tables = Tables(train, device).warm_up()
    others = Tables(train, device)
    pair = Pair(
        lambda *inputs: train(holders[0], *inputs), lambda *inputs: train(holders[1], *inputs), bags
    )
    for holders in (tables.both, others.both):  # noqa: B007
        pair.settle()
    tables.check_state()
    others.check_state()


def test_a_bad_id_changes_nothing(device):
    tables = Tables(train, device).warm_up()
    before, (indices, offsets) = tables.both[1].state_dict(), on(device, bags())
    with pytest.raises(IndexError):
        tables.replayed(indices + 10, offsets)
    assert_identical(tables.both[1].state_dict(), before)
    with replays(1):
        tables.run()
    tables.check_state()


def test_a_deferred_step_inside_runs_each_time(device):
    def step(tables, *inputs):
        loss = train(tables, *inputs)
        tables.step()
        return loss

    tables = Tables(step, device, deferred=True)
    with warned(), replays(0):
        tables.run(6)
    tables.check_state()


def test_a_deferred_step_outside_applies_the_replays_gradients(device):
    tables = Tables(train, device, deferred=True)
    with replays(8 - WARM_UP):
        for _ in range(4):
            tables.run(2)
            for each in tables.both:
                each.step()
    tables.check_state()
