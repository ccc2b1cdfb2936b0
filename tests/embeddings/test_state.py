"""State dicts, copies and conversions."""

import copy
import gc
import io
import random
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.embeddings.reference import (
    DTYPES,
    OPTIMIZERS,
    as_batch,
    assert_same_state,
    make,
    random_batch,
    train,
)
from tests.embeddings.test_folder import TRAINED, trained_state
from tests.support import assert_identical, run_script
from torch_kiln.embeddings import TableBatchedEmbeddingBags, _records

SPECS = [(30, 5), (7, 1)]


@pytest.fixture(autouse=True)
def _many_chunks(monkeypatch):
    monkeypatch.setattr(_records, "_CHUNK_BYTES", 64)


def trained(module, seed=0):
    rng = random.Random(seed)
    for _ in range(3):
        train(module, *random_batch(rng, [30, 7], 5))
    return module


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=isinstance(value, dict))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_checkpoint_resumes_exactly_in_any_storage(tmp_path, optimizer, dtype):
    options = {"optimizer": optimizer, "dtype": dtype}
    module = trained(make(SPECS, **options))
    for seed, stored in [(1, {"storage": tmp_path, "cache_rows": 9}), (2, {})]:
        # Its cache is full of changed rows.
        other = trained(make(SPECS, seed, **options, **stored), seed)
        nn.Sequential(other).load_state_dict(saved_and_loaded(nn.Sequential(module).state_dict()))
        assert_same_state(trained(other, 5), trained(module, 5))
        module = other


def test_keys_shapes_and_types():
    state = make([(3, 2)], optimizer="adam", dtype=torch.bfloat16).state_dict()
    assert {key: (value.shape, value.dtype) for key, value in state.items()} == {
        "tables.0.weight": ((3, 2), torch.bfloat16),
        "tables.0.exp_avg": ((3, 2), torch.float32),
        "tables.0.exp_avg_sq": ((3, 2), torch.float32),
        "step": ((), torch.int64),
        "seed": ((), torch.int64),
    }


@pytest.mark.parametrize("is_stored", [False, True])
def test_state_dict_is_a_copy(tmp_path, is_stored):
    module = make(SPECS, storage=tmp_path if is_stored else None)
    state = module.state_dict()
    trained(module)
    assert_identical(state, make(SPECS).state_dict())
    state["tables.0.weight"].zero_()
    assert_same_state(module, trained(make(SPECS)))


def test_weights_alone_load_and_leave_the_optimizer():
    module = trained(make(SPECS, optimizer="adagrad"))
    expected = module.state_dict() | {"tables.1.weight": torch.ones(7, 1)}
    given = {"tables.1.weight": torch.ones(7, 1).double(), "tables.2.weight": torch.ones(1)}
    keys = module.load_state_dict(given, strict=False)
    assert keys.missing_keys == ["tables.0.weight", "tables.0.sum", "tables.1.sum", "step", "seed"]
    assert keys.unexpected_keys == ["tables.2.weight"]
    assert_identical(module.state_dict(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables.1.weight": torch.ones(1, 1)}, r"tables.1.weight .* \[7, 1\], not of \[1, 1\]"),
        ({"step": 3}, "step must be a tensor"),
        ({"step": torch.tensor(-1)}, "step must not be negative"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    module = make(SPECS)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(make(SPECS, seed=1).state_dict() | change)
    assert_same_state(module, make(SPECS))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_independent(duplicate):
    module = trained(make(SPECS, optimizer="adam", lr=0.3, dtype=torch.float16))
    other = trained(duplicate(module), 1)
    assert module.state_dict()["step"] == 3
    assert_same_state(other, trained(module, 1))


def test_a_pickle_of_commit_1eb82ba_opens_and_trains():
    """Never write this file again. It holds the state of the folder `format_1_trained`."""
    module = torch.load(Path(__file__).with_name("pickle_1eb82ba.pt"), weights_only=False)
    options = {"pooling": "mean", "feature_table_map": [1, 0], "bounds_check": "warn"}
    expected = make(**TRAINED, **options, lr=0.25)
    expected.load_state_dict(trained_state())
    batch = as_batch([39, 2], [299, 7, 7])
    assert_identical(train(module, *batch), train(expected, *batch))
    assert_same_state(module, expected)


def test_a_folder_is_not_copied(tmp_path):
    with pytest.raises(TypeError, match=r"Use state_dict\(\)"):
        copy.deepcopy(make(SPECS, storage=tmp_path))


def test_freezing_a_model_freezes_its_tables():
    module = make(SPECS)
    nn.Sequential(module).requires_grad_(False)
    scales = torch.ones(2, requires_grad=True)
    train(module, *as_batch([1], [2]), scales)
    assert scales.grad.all()
    assert not module(*as_batch([1], [2])).requires_grad
    assert_same_state(module, make(SPECS))


def test_a_graph_keeps_its_tables():
    scales = torch.ones(2, requires_grad=True)
    result = make(SPECS)(*as_batch([1], [2]), scales)
    gc.collect()
    result.sum().backward()
    torch.testing.assert_close(scales.grad.sum(), result.sum())


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_conversion_from_and_to_embedding_bags(tmp_path, mode, is_stored):
    bags = nn.ModuleList(nn.EmbeddingBag(*spec, mode=mode) for spec in SPECS)
    storage = tmp_path if is_stored else None
    module = TableBatchedEmbeddingBags.from_embedding_bags(bags, lr=0.1, storage=storage)

    def each_bag(bags, *_):
        ids = torch.tensor([[[1, 29], [3, 3]], [[0, 6], [6, 2]]])
        return torch.cat([bag(part) for bag, part in zip(bags, ids, strict=True)], dim=1)

    batch = as_batch([1, 29], [3, 3], [0, 6], [6, 2])
    torch.testing.assert_close(train(module, *batch), train(each_bag, bags))
    torch.optim.SGD(bags.parameters(), lr=0.1).step()
    converted = module.to_embedding_bags()
    torch.testing.assert_close(each_bag(converted), each_bag(bags))
    assert all(bag.weight.requires_grad for bag in converted)


def test_conversion_keeps_dtype_freezing_and_lack_of_pooling():
    original = nn.Embedding.from_pretrained(torch.randn(4, 3).half())
    (back,) = TableBatchedEmbeddingBags.from_embedding_bags([original]).to_embedding_bags()
    assert type(back) is nn.Embedding
    assert not back.weight.requires_grad
    assert torch.equal(back.weight, original.weight)
    assert back.weight.dtype == torch.float16


@pytest.mark.parametrize(
    ("bags", "message"),
    [
        ([], "at least one module"),
        ([nn.Linear(2, 2)], "module 0 is a Linear"),
        ([nn.EmbeddingBag(2, 2, mode="max")], "not 'max'"),
        ([nn.EmbeddingBag(2, 2, padding_idx=0)], "module 0 sets padding_idx"),
        ([nn.EmbeddingBag(2, 2, max_norm=1)], "module 0 sets max_norm"),
        ([nn.EmbeddingBag(2, 2)] * 2, "feature_table_map"),
        ([nn.EmbeddingBag(2, 2), nn.EmbeddingBag(2, 2, mode="sum")], "must agree in mode"),
    ],
)
def test_modules_that_would_change_are_not_converted(bags, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TableBatchedEmbeddingBags.from_embedding_bags(bags)


def test_conversion_does_not_overwrite_a_folder(tmp_path):
    make(SPECS, storage=tmp_path).close()
    bags = [nn.EmbeddingBag(*spec) for spec in SPECS]
    with pytest.raises(FileExistsError, match="already holds tables"):
        TableBatchedEmbeddingBags.from_embedding_bags(bags, storage=tmp_path)


def test_tables_need_no_device_and_importing_defines_no_operator():
    run_script("""
        assert not hasattr(torch.ops.kiln_embedding, "lookup")
        tables = torch_kiln.embeddings.TableBatchedEmbeddingBags([(3, 2)])
        tables(torch.arange(2), torch.arange(3)).sum().backward()
        assert tables.state_dict()["step"] == 1
        assert not hasattr(torch, "kiln")
    """)
