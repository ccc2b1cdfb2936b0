"""Lookups and updates against F.embedding_bag and optimizers in float64."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.embeddings import reference
from tests.embeddings.reference import (
    DTYPES,
    OPTIMIZERS,
    as_batch,
    assert_same_state,
    make,
    random_batch,
    train,
)
from tests.support import assert_identical

NARROW = DTYPES[1:]
DIMS = st.sampled_from([1, 2, 3, 4, 7, 8, 13, 16, 31, 64, 127, 130])


def weight_of(module, table=0):
    return module.state_dict()[f"tables.{table}.weight"]


def with_weights(weight, **options):
    module = make([tuple(weight.shape)], dtype=weight.dtype, **options)
    module.load_state_dict({"tables.0.weight": weight}, strict=False)
    return module


def each_row(rows):
    return torch.arange(rows), torch.arange(rows + 1)


@st.composite
def setups(draw):
    pooling = draw(st.sampled_from(["sum", "mean", "none"]))
    dims = st.just(draw(DIMS)) if pooling == "none" else DIMS
    specs = draw(
        st.lists(st.tuples(st.sampled_from([1, 5, 40, 600]), dims), min_size=1, max_size=3)
    )
    features = draw(st.lists(st.integers(0, len(specs) - 1), min_size=1, max_size=4))
    return specs, features, pooling


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    setup=setups(),
    weight_decay=st.sampled_from([0.0, 0.1]),
    passes=st.sampled_from([None, 1, 3]),
    is_weighted=st.booleans(),
    types=st.tuples(*[st.sampled_from([torch.int32, torch.int64])] * 2),
    seed=st.integers(0, 2**32),
)
def test_training_matches_float64(optimizer, setup, weight_decay, passes, is_weighted, types, seed):
    specs, features, pooling = setup
    rng = random.Random(seed)
    # With a tiny eps, a gradient that nearly cancels would make any float32 result arbitrary.
    rule = {"optimizer": optimizer, "eps": 0.1, "betas": (0.8, 0.9), "weight_decay": weight_decay}
    module = make(
        specs, seed, feature_table_map=features, pooling=pooling, deferred=bool(passes), **rule
    )
    weights = [torch.randn(spec) for spec in specs]
    module.load_state_dict({f"tables.{i}.weight": w for i, w in enumerate(weights)}, strict=False)
    oracle = reference.Tables(weights, features, pooling, **rule)

    def assert_close(actual, expected):
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=2e-5)

    for _ in range(3):
        module.lr = rng.uniform(0, 0.2)
        for _ in range(passes or 1):
            batch = random_batch(rng, [specs[table][0] for table in features], rng.randint(0, 6))
            batch = [part.to(dtype) for part, dtype in zip(batch, types, strict=True)]
            scales = doubles = None
            if is_weighted and pooling == "sum":
                scales = torch.randn(len(batch[0]), requires_grad=True)
                doubles = scales.detach().double().requires_grad_()
            actual, expected = module(*batch, scales), oracle(*batch, doubles)
            assert_close(actual, expected)
            gradient = torch.randn(actual.shape)
            actual.backward(gradient)
            expected.backward(gradient.double())
            if scales is not None:
                assert_close(scales.grad, doubles.grad)
        module.step()
        oracle.step(module.lr)

    state = module.state_dict()
    assert state.pop("step") == 3
    del state["seed"]
    assert_close(state, oracle.state_dict())


@pytest.mark.parametrize(
    ("name", "peer"),
    [("sgd", torch.optim.SGD), ("adagrad", torch.optim.Adagrad), ("adam", torch.optim.Adam)],
)
def test_rows_that_are_always_touched_follow_torch_optim(name, peer):
    settings = {"lr": 0.05, "weight_decay": 0.2} | ({} if name == "sgd" else {"eps": 1e-8})
    weight = torch.randn(5, 19, requires_grad=True)
    module = with_weights(weight, optimizer=name, **settings)
    optimizer = peer([weight], **settings)
    for _ in range(20):
        weight.grad = torch.randn(5, 19)
        optimizer.step()
        module(*each_row(5)).backward(weight.grad)
    torch.testing.assert_close(weight_of(module), weight)


def test_ids_that_differ_only_in_high_bits_stay_apart():
    module = with_weights(torch.zeros(2**22 + 2, 1), lr=1)
    ids = torch.tensor([2**22 + 1, 1, 2**11 + 1, 2**22 + 1, 2**17 + 1, 1, 1]).repeat(500)
    module(ids, torch.tensor([0, len(ids)])).sum().backward()
    assert_identical(weight_of(module)[:, 0], -ids.bincount().float())


@pytest.mark.parametrize(
    "layout",
    [lambda g: g.t().contiguous().t(), lambda g: g[:1, :1].expand_as(g), lambda g: g._neg_view()],
)
@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_strided_arguments(layout, pooling):
    indices, offsets = as_batch([1, 2], [3], [], [0, 0, 2])
    dense, strided = (make([(4, 5), (4, 5)], pooling=pooling) for _ in range(2))
    result = strided(indices.repeat_interleave(2)[::2], offsets.repeat_interleave(3)[::3])
    gradient = layout(torch.randn(result.shape))
    result.backward(gradient)
    dense(indices, offsets).backward(torch.tensor(gradient.tolist()))
    assert_same_state(strided, dense)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_sample_weights_see_the_rows_of_their_own_lookup(dtype):
    module = with_weights(torch.tensor([[1.0, 2.0], [4.0, 8.0]]), lr=1)
    scales = [torch.ones(2, dtype=dtype, requires_grad=True) for _ in range(2)]
    sum(module(*as_batch([0, 1]), each).sum() for each in scales).backward()
    assert [each.grad.tolist() for each in scales] == [[3, 12], [3, 12]]
    assert weight_of(module).tolist() == [[-1, 0], [2, 6]]


def test_backward_uses_the_rate_that_its_lookup_saw():
    module = with_weights(torch.zeros(1, 1), lr=2)
    result = module(*each_row(1))
    module.set_learning_rate(5)
    result.sum().backward()
    assert weight_of(module).item() == -2
    module(*each_row(1)).sum().backward()
    assert weight_of(module).item() == -7


def test_deferred_gradients_wait_for_step_and_apply_once():
    module = with_weights(torch.zeros(1, 1), deferred=True)
    for _ in range(2):
        module(*each_row(1)).sum().backward()
    assert weight_of(module).item() == 0
    module.lr = 3
    module.step()
    module.step()
    module(*each_row(1)).sum().backward()
    module.zero_grad()
    module.step()
    assert weight_of(module).item() == -6
    assert module.state_dict()["step"] == 1


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("dim", [1, 4, 8])
def test_every_narrow_value_is_read_and_written_back_exactly(dtype, dim):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, dim)
    module = with_weights(weight, pooling="none")
    result = module(*each_row(len(weight)))
    assert_identical(result, weight.float())
    result.backward(torch.zeros(weight.shape))
    assert_identical(weight_of(module), weight)


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_rows_are_summed_in_float32(dtype):
    module = with_weights(torch.tensor([[4096.0] * 77, [1.0] * 77], dtype=dtype))
    assert_identical(module(*as_batch([0, 1, 1, 1])), torch.full((1, 77), 4099.0))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0, 2.0**-20, 2.0**-14 - 2.0**-24, 1024.0])
@pytest.mark.parametrize("share", [0.02, 0.25, 0.9])
def test_stochastic_rounding_is_unbiased(dtype, start, share):
    # Below float32's normal numbers, a share of the last place cannot be asked for.
    low = torch.tensor(start or (0.0 if dtype == torch.float16 else 1e-30), dtype=dtype)
    high = torch.nextafter(low, low.new_tensor(torch.inf))
    module = with_weights(low.expand(400, 101), lr=1)
    module(*each_row(400)).backward(((low.float() - high.float()) * share).expand(400, 101))
    went_up = weight_of(module) == high
    assert (went_up | (weight_of(module) == low)).all()
    deviation = (share * (1 - share)) ** 0.5
    assert went_up.double().mean() == pytest.approx(share, abs=4.5 * deviation / 40_400**0.5)
    # Neither rows nor columns share their noise.
    assert went_up.double().mean(0).std() == pytest.approx(deviation / 400**0.5, rel=0.3)
    assert went_up.double().mean(1).std() == pytest.approx(deviation / 101**0.5, rel=0.3)


@pytest.mark.parametrize("dtype", NARROW)
def test_small_steps_add_up_in_narrow_weights(dtype):
    module = with_weights(torch.ones(1, 64, dtype=dtype), lr=2e-4)
    for _ in range(1000):
        module(*each_row(1)).sum().backward()
    assert weight_of(module).float().mean() == pytest.approx(0.8, abs=0.015)
    assert weight_of(module).float().std() < 0.05


@pytest.mark.parametrize("dtype", NARROW)
def test_overflow_and_nan_reach_narrow_weights(dtype):
    module = with_weights(torch.zeros(1, 4, dtype=dtype), lr=1)
    gradient = torch.tensor([[torch.nan, torch.inf, -(2.0**17), 2.0**100]])
    module(*each_row(1)).backward(gradient)
    assert_identical(weight_of(module), -gradient.to(dtype))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_narrow_update_is_a_neighbour_of_float32s(dtype, optimizer):
    weight = torch.randn(9, 29).to(dtype)
    narrow, wide = (
        with_weights(each, optimizer=optimizer, weight_decay=0.1)
        for each in (weight, weight.float())
    )
    batch = random_batch(random.Random(0), [9], 8)
    assert_identical(train(narrow, *batch), train(wide, *batch))
    actual, expected = narrow.state_dict(), wide.state_dict()
    rounded, exact = actual.pop("tables.0.weight"), expected.pop("tables.0.weight")
    below, above = (rounded.nextafter(rounded.new_tensor(end)) for end in (-torch.inf, torch.inf))
    assert ((below < exact) & (exact < above)).all()
    assert_identical(actual, expected)


def long_run(optimizer, dtype, deferred):
    specs = [(3000, 77), (7, 128), (500, 3)]
    options = {"optimizer": optimizer, "dtype": dtype, "deferred": deferred, "weight_decay": 0.01}
    module = make(specs, feature_table_map=[0, 1, 2, 0], lr=1e-4, **options)
    rng = random.Random(0)
    results = []
    for _ in range(2):
        batch = random_batch(rng, [3000, 7, 500, 3000], 150, longest=12)
        scales = torch.rand(len(batch[0]), requires_grad=True)
        results += [train(module, *batch, scales), scales.grad]
        module.step()
    return results, module.state_dict()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_depend_on_neither_threads_nor_instruction_set(optimizer, dtype, monkeypatch):
    deferred = dtype == torch.bfloat16
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = long_run(optimizer, dtype, deferred)
        for count, isa in [(2, "avx2"), (5, "baseline")]:
            torch.set_num_threads(count)
            monkeypatch.setenv("KILN_MAX_ISA", isa)
            assert_identical(long_run(optimizer, dtype, deferred), expected)
    finally:
        torch.set_num_threads(threads)
