"""int8 and int4 rows."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.embeddings.reference import as_batch, assert_same_state, make, random_batch, train
from tests.support import assert_identical, on
from torch_kiln.embeddings import TableBatchedEmbeddingBags, _records, fbgemm

# The kernels take columns in blocks of 64, 32, 16, 8, 4 and 1.
SPECS = [(30, 127), (7, 1), (9, 6)]
BITS = {torch.int8: 8, torch.int4: 4}


@pytest.fixture(params=BITS, ids=str)
def dtype(request, monkeypatch):
    monkeypatch.setattr(_records, "_CHUNK_BYTES", 600)
    return request.param


def batch(seed=0):
    return random_batch(random.Random(seed), [rows for rows, _ in SPECS], 6)


def trained(specs=SPECS, **options):
    module = make(specs, lr=0.1, **options)
    for seed in range(2):
        train(module, *batch(seed))
    return module


def weights_of(module):
    return [bag.weight.detach() for bag in module.to_embedding_bags()]


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_each_weight_is_within_half_a_step(dtype, source):
    module = trained(optimizer="adam", dtype=source)
    for near, exact in zip(weights_of(module.quantize(dtype)), weights_of(module), strict=True):
        least, most = exact.double().aminmax(dim=1, keepdim=True)
        half_step = (most - least) / (2 ** BITS[dtype] - 1) / 2
        assert ((near - exact.double()).abs() <= half_step * 1.0001).all()


@pytest.mark.filterwarnings("ignore:.*id 99")
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_lookups_are_those_of_the_dequantized_rows(dtype, pooling, tmp_path):
    specs = [(rows, 127) for rows, _ in SPECS] if pooling == "none" else SPECS
    module = trained(specs, pooling=pooling, bounds_check="warn")
    served = module.quantize(dtype), module.quantize(dtype, storage=tmp_path, cache_rows=5)
    floats = TableBatchedEmbeddingBags.from_embedding_bags(
        served[0].to_embedding_bags(), bounds_check="warn"
    )
    indices, offsets = batch(3)
    indices[0] = 99
    outcomes = []
    for each in (floats, *served):
        weights = torch.linspace(-1, 1, len(indices), requires_grad=True)
        result = each(indices, offsets, weights if pooling == "sum" else None)
        assert each.dropped_ids() == 1
        assert result.requires_grad == (pooling == "sum")
        outcomes.append(
            (result, *(torch.autograd.grad(result.sum(), weights) if pooling == "sum" else ()))
        )
    assert_identical(outcomes[1:], [outcomes[0]] * 2)


def test_pytorchs_quantized_bags_read_the_state_alike(dtype):
    """Their rows end with the scale and the bias, which at 4 bits are float16."""
    bits, weight = BITS[dtype], torch.randn(20, 16)
    bags = [nn.EmbeddingBag.from_pretrained(weight, mode="sum")]
    served = TableBatchedEmbeddingBags.from_embedding_bags(bags, dtype=dtype)
    state = served.state_dict()
    numbers = torch.stack([state["tables.0.scale"], state["tables.0.bias"]], dim=1)
    numbers = numbers.half() if bits == 4 else numbers
    packed = torch.cat([state[f"tables.0.int{bits}_codes"], numbers.view(torch.uint8)], dim=1)
    name = {8: "byte", 4: "4bit"}[bits]
    look_up = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")
    ids = random_batch(random.Random(0), [20], 9)
    tolerance = {8: 1e-5, 4: 1e-2}[bits]
    expected = look_up(packed, *ids, include_last_offset=True)
    torch.testing.assert_close(served(*ids), expected, rtol=0, atol=tolerance)
    if bits == 8:
        assert_identical(packed, torch.ops.quantized.embedding_bag_byte_prepack(weight))


def test_constant_tiny_and_huge_rows(dtype):
    weight = torch.tensor([[0.0, 0, 0], [-3, -3, -3], [0, 1e-45, 0], [-1e38, 1e38, 1e38]])
    bags = [nn.Embedding.from_pretrained(weight)]
    served = TableBatchedEmbeddingBags.from_embedding_bags(bags, dtype=dtype)
    torch.testing.assert_close(served(*as_batch(range(4))), weight, rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 3e38])
def test_a_row_without_a_finite_range_is_named_and_nothing_is_made(dtype, bad, tmp_path):
    module = make(SPECS)
    state = module.state_dict()
    state["tables.0.weight"][21, :2] = torch.tensor([bad, -bad])
    module.load_state_dict(state)
    with pytest.raises(ValueError, match=r"tables.0.weight cannot be quantized.* row 21"):
        module.quantize(dtype, storage=tmp_path)
    assert not list(tmp_path.iterdir())
    served = make(SPECS, seed=1, dtype=dtype)
    with pytest.raises(RuntimeError, match="row 21"):
        served.load_state_dict(state)
    assert_same_state(served, make(SPECS, seed=1, dtype=dtype))


def test_served_tables_are_saved_opened_and_copied(dtype, tmp_path):
    module = trained(optimizer="adagrad", storage=tmp_path / "trained", cache_rows=99)
    served = module.quantize(dtype, storage=tmp_path / "served")
    assert_same_state(module, trained(optimizer="adagrad"))
    expected, loaded = served(*batch()), make(SPECS, dtype=dtype)
    loaded.load_state_dict(served.state_dict())
    served.close()
    with pytest.raises(FileExistsError, match="already holds tables"):
        module.quantize(dtype, storage=tmp_path / "served")
    converted = make(SPECS, dtype=dtype)
    converted.load_state_dict(module.state_dict(), strict=False)
    opened = make(SPECS, dtype=dtype, storage=tmp_path / "served")
    for each in (opened, loaded, copy.deepcopy(loaded), converted):
        assert_identical(each(*batch()), expected)
    # Two places for each row, with its scale, bias and checksum.
    words = sum(rows * (3 + -(-dim * BITS[dtype] // 32)) for rows, dim in SPECS)
    assert (tmp_path / "served/rows.bin").stat().st_size == 2 * 4 * words


def test_the_other_width_does_not_load():
    with pytest.raises(RuntimeError, match=r"Missing key.*int4_codes"):
        make([(3, 1)], dtype=torch.int4).load_state_dict(make([(3, 1)]).quantize().state_dict())


def test_quantizing_draws_no_random_number_and_takes_fbgemms_class():
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(5, 4, 3, 0)], feature_table_map=[0, 0])
    module.init_embedding_weights_uniform(-1, 1)
    before = torch.get_rng_state()
    served = module.quantize()
    assert torch.equal(torch.get_rng_state(), before)
    ids = as_batch([1], [4])
    torch.testing.assert_close(served(*ids), module(*ids).detach(), rtol=0, atol=1 / 255)


def test_served_tables_compile_and_stay_on_the_device(dtype, device):
    expected = trained().quantize(dtype)
    compiled = torch.compile(expected, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(*batch()), expected(*batch()))
    result = trained().to(device).quantize(dtype)(*batch())
    assert result.device.type == "kiln"
    assert_identical(on("cpu", result), expected(*batch()))


def test_training_is_refused(dtype):
    served = make(SPECS, dtype=dtype).requires_grad_()
    with pytest.raises(RuntimeError, match="quantized tables cannot be trained"):
        train(served, *batch())
    with pytest.raises(ValueError, match="take no optimizer"):
        make(SPECS, dtype=dtype, optimizer="adam")
    with pytest.raises(ValueError, match=r"must be torch\.int8 or torch\.int4"):
        served.quantize(torch.float16)


def test_every_instruction_set_reads_the_same_bits(dtype, monkeypatch):
    expected = trained().quantize(dtype)(*batch())
    monkeypatch.setenv("KILN_MAX_ISA", "baseline")
    assert_identical(trained().quantize(dtype)(*batch()), expected)
