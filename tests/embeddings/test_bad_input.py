import warnings

import pytest
import torch

from tests.embeddings.reference import as_batch, assert_same_state, make, train
from tests.support import assert_identical

SPECS = [(10, 4), (5, 4)]


@pytest.fixture(params=["memory", "folder"])
def where(request, tmp_path):
    return {} if request.param == "memory" else {"storage": tmp_path, "cache_rows": 2}


@pytest.mark.parametrize("bad", [5, -1, 2**40, -(2**63)])
def test_bad_id_is_named_and_changes_nothing(where, bad):
    module = make(SPECS, feature_table_map=[0, 0, 1], **where)
    batch = as_batch([9], [1, 2], [], [3], [4], [0, bad])
    message = rf"table 1 \(feature 2\), sample 1 has the id {bad}, but the table has 5 rows"
    for call in (module, module.prefetch):
        with pytest.raises(IndexError, match=message):
            call(*batch)
    assert batch[0][-1] == bad
    assert not any(module.cache_stats().values())
    assert_same_state(module, make(SPECS))


def test_id_that_turns_bad_before_backward_changes_nothing(where):
    module = make(SPECS, **where)
    indices, offsets = as_batch([1], [2])
    result = module(indices, offsets)
    indices.numpy()[1] = 7
    with pytest.raises(IndexError, match=r"table 1 .* sample 0 has the id 7"):
        result.sum().backward()
    assert_same_state(module, make(SPECS))


@pytest.mark.parametrize("bounds_check", ["error", "warn"])
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 1, 2, 3, 4], r"table 0 \(feature 0\), sample 0 has the offsets 1 to 1"),
        ([0, 2, 1, 3, 4], r"table 0 \(feature 0\), sample 1 has the offsets 2 to 1"),
        ([0, 1, 2, 9, 4], r"table 1 \(feature 1\), sample 0 has the offsets 2 to 9"),
        ([0, 1, 2, 3, 3], r"table 1 \(feature 1\), sample 1 has the offsets 3 to 3.* end at 4"),
        ([0, -1, 2, 3, 4], r"sample 0 has the offsets 0 to -1"),
        ([0, 1, 2, 4], r"take 2\*B\+1 offsets, but there are 4"),
        ([], r"but there are 0"),
        ([0], r"without samples .* 4 ids"),
    ],
)
def test_bad_offsets(bounds_check, offsets, message):
    module = make(SPECS, bounds_check=bounds_check)
    with pytest.raises(ValueError, match=message):
        module(torch.arange(4), torch.tensor(offsets, dtype=torch.long))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.ones(2)}, TypeError, "indices must be int32 or int64"),
        ({"offsets": torch.arange(3).short()}, TypeError, "offsets must be int32 or int64"),
        ({"indices": torch.ones(2, 1).long()}, ValueError, "indices must have one dimension"),
        ({"indices": torch.tensor(1).expand(2**31)}, ValueError, "at most 2147483647 indices"),
        ({"per_sample_weights": torch.ones(3)}, ValueError, r"shape of indices, \[2\], not \[3\]"),
        ({"per_sample_weights": torch.ones(2).long()}, TypeError, "must be floating point"),
    ],
)
def test_bad_tensors(change, error, message):
    with pytest.raises(error, match=message):
        make(SPECS)(**{"indices": torch.arange(2), "offsets": torch.arange(3)} | change)


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_sample_weights_need_a_sum(pooling):
    with pytest.raises(ValueError, match='need pooling="sum"'):
        make(SPECS, pooling=pooling)(*as_batch([1], [2]), torch.ones(2))


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_dropped_ids_are_as_if_absent(where, pooling):
    module = make(SPECS, pooling=pooling, bounds_check="warn", optimizer="adam", **where)
    clean = make(SPECS, pooling=pooling, optimizer="adam")
    indices, offsets = as_batch([1, 10, 2], [-1], [4, 4], [5, 0])
    kept = torch.tensor([True, False, True, False, True, True, False, True])
    original = indices.clone()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            module.prefetch(indices, offsets)
            actual = train(module, indices, offsets)
            expected = train(clean, *as_batch([1, 2], [], [4, 4], [0]))
            assert_identical(actual[kept] if pooling == "none" else actual, expected)
    assert pooling != "none" or not actual[~kept].any()
    assert len(caught) == 1
    assert "table 0 (feature 0), sample 0 has the id 10" in str(caught[0].message)
    assert module.dropped_ids() == 6
    assert_identical(indices, original)
    assert_same_state(module, clean)


def test_dropped_ids_weight_has_no_effect_and_no_gradient():
    module = make(SPECS, bounds_check="warn")
    rows = module.state_dict()["tables.0.weight"]
    scales = torch.tensor([torch.inf, 2.0], requires_grad=True)
    with pytest.warns(UserWarning, match="id 11"):
        result = module(*as_batch([11, 3], []), scales)
    result.sum().backward()
    assert_identical(result[0, :4], 2 * rows[3])
    torch.testing.assert_close(scales.grad, torch.tensor([0, rows[3].sum()]))


def test_second_derivatives_are_refused():
    module = make(SPECS)
    scales = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph=True is not supported"):
        torch.autograd.grad(module(*as_batch([1], [2]), scales).sum(), scales, create_graph=True)
    assert_same_state(module, make(SPECS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"specs": []}, "at least one table"),
        ({"specs": [10, 4]}, r"specs\[0\] must be \(rows, dim\)"),
        ({"specs": [(3, 4), (0, 4)]}, "the rows of table 1 must be from 1"),
        ({"specs": [(3, 0)]}, "the dim of table 0 must be from 1"),
        ({"specs": [(3.0, 4)]}, "the rows of table 0 must be an integer"),
        ({"specs": [(2**40, 2**20)]}, "the number of weights must be from 1"),
        ({"specs": [(3, 4), (3, 5)], "pooling": "none"}, "one dim for all features"),
        ({"feature_table_map": [0, 2]}, r"feature_table_map\[1\] must be from 0 to 1"),
        ({"feature_table_map": []}, "at least one feature"),
        ({"pooling": "max"}, "pooling must be one of 'sum', 'mean', 'none', not 'max'"),
        ({"optimizer": "lamb"}, "optimizer must be one of"),
        ({"dtype": torch.float64}, "dtype must be one of"),
        ({"cache_policy": "fifo"}, "cache_policy must be one of"),
        ({"bounds_check": "ignore"}, "bounds_check must be one of"),
        ({"lr": -1}, "lr must be at least 0"),
        ({"eps": float("nan")}, "eps must be at least 0"),
        ({"betas": (0.9, 1)}, r"betas\[1\] must be at least 0 and below 1"),
        ({"cache_rows": 4}, "cache_rows needs storage"),
        ({"storage": "", "cache_rows": -1}, "cache_rows must be from 0"),
        ({"storage": ""}, "storage must name a folder"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(**{"specs": SPECS} | options)


def test_tables_past_the_address_space_are_refused():
    with pytest.raises(torch.OutOfMemoryError, match="storage="):
        make([(2**40, 2**16)])
