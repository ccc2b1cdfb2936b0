"""Quantized models on the device, against the same ones in eager on the CPU."""

import copy
import io
import sys
import types

import pytest
import torch
import transformers
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import intrinsic
from torch.ao.nn.quantized import dynamic
from torch.testing._internal.two_tensor import TwoTensor
from torchao import quantization as q
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import torch_kiln
from tests.support import assert_identical, assert_same, count, counts, peak_bytes, unfused
from torch_kiln import metrics
from torch_kiln._frameworks import torchao as glue

pytestmark = [
    pytest.mark.filterwarnings("error::torch_kiln.ReplayWarning"),
    pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization|quantize_per_tensor).*deprecated"),
]

ASYMMETRIC = q.MappingType.ASYMMETRIC
STATIC = torch.full((1, 1, 1), 0.03), torch.full((1, 1, 1), 5, dtype=torch.int8)
# Their products are of integers, so that every bit must be eager's.
INTEGER = {
    "dynamic": q.Int8DynamicActivationInt8WeightConfig(),
    "dynamic, per tensor": q.Int8DynamicActivationInt8WeightConfig(
        granularity=q.PerTensor(), reduce_range=True
    ),
    "dynamic, asymmetric": q.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC),
    "static": q.Int8StaticActivationInt8WeightConfig(*STATIC, q.PerTensor(), ASYMMETRIC),
}
CONFIGS = INTEGER | {
    "int8": q.Int8WeightOnlyConfig(),
    "int8, per tensor": q.Int8WeightOnlyConfig(granularity=q.PerTensor()),
    "int8, groups": q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
    "int4": PrototypeInt4WeightOnlyConfig(32),
    "int4, hqq": PrototypeInt4WeightOnlyConfig(64, "hqq"),
    "intx": q.IntxWeightOnlyConfig(),
    "intx, groups": q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32), ASYMMETRIC),
    "intx, dynamic": q.Int8DynamicActivationIntxWeightConfig(torch.int4),
}
ONE_OF_EACH = ["dynamic", "int8", "int4", "intx, groups"]
TABLES = ["int8", "int8, per tensor", "int8, groups", "intx, groups"]


@pytest.fixture(autouse=True)
def _inference():
    """Most configurations also switch on these settings, for the whole process."""
    names = ("coordinate_descent_tuning", "coordinate_descent_check_all_directions")
    settings = torch._inductor.config
    kept = {name: getattr(settings, name) for name in (*names, "force_fuse_int_mm_with_mul")}
    with settings.patch(kept), torch.no_grad():
        yield


def quantized(model, name):
    q.quantize_(model, CONFIGS[name], lambda each, _: isinstance(each, nn.Linear | nn.Embedding))
    return model


def twins(model, name):
    """Each is quantized where it is."""
    on_device = quantized(copy.deepcopy(model).to("kiln"), name)
    return quantized(model, name), on_device


def assert_near(actual, expected):
    """To a few roundings of the largest element, since the sums have another order."""
    error = torch.finfo(expected.dtype).eps * (2 if expected.dtype is torch.bfloat16 else 8)
    assert_same(actual, expected, rtol=0, atol=error * float(expected.abs().max()))


def run_uncut(model, x):
    x = x.to("kiln")
    torch_kiln.sync()
    metrics.clear_all()
    y = model(x)
    assert count("ExecuteComputation") == 0
    assert not counts("aten::")
    torch_kiln.sync()
    assert not unfused()
    return y


def replayed(model, x):
    function = torch_kiln.compile(model, is_fn_pure=True)
    for _ in range(4):
        function(x)
    before = count("ReplayedCall")
    function(x)
    assert count("ReplayedCall") == before + 1
    return function


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def inner_tensors(weight):
    return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]


def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_linear_is_eagers_with_no_cut(name, dtype):
    eager, model = twins(nn.Linear(128, 48, dtype=dtype), name)
    assert_identical(inner_tensors(model.weight), inner_tensors(eager.weight))
    for sizes in [(1, 1), (3, 5), (2, 40)]:
        x = torch.randn(*sizes, 128, dtype=dtype)
        x[0, 1:2] = 0
        (assert_identical if name in INTEGER else assert_near)(run_uncut(model, x), eager(x))


@pytest.mark.parametrize("name", ["dynamic", "dynamic, asymmetric"])
def test_integer_matmuls_take_any_sizes(name):
    eager, model = twins(nn.Linear(13, 7, bias=False), name)
    for x in (torch.randn(13), torch.randn(3, 13), torch.randn(13, 5).t()):
        assert_identical(run_uncut(model, x), eager(x))


def test_an_input_is_quantized_in_one_kernel():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 16))
    run_uncut(quantized(model.to("kiln"), "dynamic"), torch.randn(2, 9, 64))
    # The other two are the matmuls, with their scales, their biases and the activation.
    assert count("KernelLaunch") == 4


@pytest.mark.parametrize("name", ["dynamic", "int8, groups", "int4"])
def test_an_input_is_scaled_first_where_the_weight_says_so(name):
    eager = quantized(nn.Linear(64, 32), name)
    eager.weight.act_pre_scale = torch.rand(64) + 0.5
    x = torch.randn(3, 64)
    assert_near(run_uncut(copy.deepcopy(eager).to("kiln"), x), eager(x))


@pytest.mark.parametrize("name", ["dynamic", "int8", "int8, groups", "intx, groups"])
def test_autocast(name):
    eager, model = twins(nn.Linear(64, 32), name)
    x = torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("kiln", torch.bfloat16):
        actual, expected = model(x.to("kiln")), eager(x)
    assert actual.dtype is expected.dtype
    assert_near(actual.bfloat16(), expected.bfloat16())


@pytest.mark.parametrize("name", ["dynamic", "int8", "int8, groups", "intx", "intx, dynamic"])
def test_gradients_pass_where_they_do_in_eager(name):
    def gradients(model, x):
        with torch.enable_grad():
            total = model(x.requires_grad_()).sum()
            return torch.autograd.grad(total, (x, model.bias), materialize_grads=True)

    eager, model = twins(nn.Linear(64, 32), name)
    x = torch.randn(3, 64)
    assert_same(gradients(model, x.to("kiln")), gradients(eager, x))


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "dynamic, asymmetric", "int8, groups"])
def test_no_weight_is_widened(name):
    model = quantized(nn.Linear(1024, 1024).to("kiln"), name)
    x = torch.randn(2, 1024).to("kiln")
    model(x).cpu()
    assert peak_bytes(lambda: model(x).cpu()) < 1024 * 1024 / 2


def test_float_weights_go_as_they_are_quantized():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))).to("kiln")
    torch_kiln.sync()
    before = torch.accelerator.memory_allocated()
    quantized(model, "int8")
    assert before - torch.accelerator.memory_allocated() > 4 * 512 * 512 * 2.9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TABLES)
def test_an_embedding_dequantizes_only_its_rows(name, dtype):
    eager, model = twins(nn.Embedding(4096, 64, padding_idx=3, dtype=dtype), name)
    for indices in (torch.tensor([[3, 4095], [0, 3]]), torch.tensor(7, dtype=torch.int32)):
        assert_identical(run_uncut(model, indices), eager(indices))
    indices = torch.tensor([1, 2]).to("kiln")
    assert peak_bytes(lambda: model(indices).cpu()) < 4096 * 64 / 8
    with pytest.raises(IndexError):
        model(indices + 4095).cpu()


def test_an_embedding_limits_its_norms():
    eager, model = twins(nn.Embedding(20, 64, max_norm=3.0, norm_type=1.0), "intx")
    indices = torch.tensor([[3, 19], [0, 3]])
    assert_near(model(indices.to("kiln")), eager(indices))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_moving_copying_and_checkpoints(name):
    eager, other = twins(nn.Linear(64, 32), name)
    x = torch.randn(3, 64)
    expected = other(x.to("kiln")).cpu()
    moved = copy.deepcopy(eager).to("kiln")
    loaded, assigned = (quantized(nn.Linear(64, 32).to("kiln"), name) for _ in range(2))
    loaded.load_state_dict(saved_and_loaded(eager.state_dict()))
    assigned.load_state_dict(saved_and_loaded(moved.state_dict()), assign=True)
    for model in (moved, copy.deepcopy(moved), loaded, assigned):
        assert all(each.device.type == "kiln" for each in inner_tensors(model.weight))
        assert_identical(model(x.to("kiln")), expected)
    back = quantized(nn.Linear(64, 32), name)
    back.load_state_dict(saved_and_loaded(other.state_dict(), map_location="cpu"))
    for model in (back, other.cpu()):
        assert torch.equal(model(x), eager(x))


def test_int4_for_gpus_is_refused():
    model = nn.Linear(128, 32).to("kiln")
    with pytest.raises(NotImplementedError, match="Use PrototypeInt4WeightOnlyConfig"):
        q.quantize_(model, q.Int4WeightOnlyConfig())
    assert model(torch.ones(128, device="kiln")).isfinite().all()


def test_another_release_of_torchao_is_left_alone(monkeypatch):
    monkeypatch.setattr(sys.modules["torchao"], "__version__", "0.180.0")
    glue.run_int8(types.ModuleType("without the class"))
    monkeypatch.undo()
    with pytest.raises(AttributeError, match="Int8Tensor"):
        glue.run_int8(types.ModuleType("without the class"))
    assert torch.ones(2, device="kiln").sum() == 2


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "static"])
def test_a_replay_follows_the_tensors_inside_a_weight(name):
    model, other, third = (quantized(nn.Linear(64, 32).to("kiln"), name) for _ in range(3))
    x = torch.randn(1, 3, 64).to("kiln")
    function = replayed(model, x)
    changes = [
        lambda: inner_tensors(model.weight)[1].mul_(2),
        lambda: setattr(model.weight, "qdata", other.weight.qdata.clone()),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(model, "weight", third.weight),
    ]
    for change in changes:
        earlier = function(x)
        change()
        before = count("ReplayedCall")
        later = function(x)
        assert count("ReplayedCall") == before + 1
        assert_identical(later, model(x).cpu())
        assert not torch.equal(later, earlier)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: setattr(weight, "act_quant_kwargs", None),
        lambda weight: setattr(weight.act_quant_kwargs, "reduce_range", True),
        lambda weight: setattr(weight, "act_pre_scale", torch.full((64,), 2.0, device="kiln")),
    ],
)
def test_a_replay_notices_other_options_of_a_weight(change):
    model = quantized(nn.Linear(64, 32).to("kiln"), "dynamic")
    x = torch.randn(3, 64).to("kiln")
    function = replayed(model, x)
    earlier = function(x)
    change(model.weight)
    assert_identical(function(x), model(x).cpu())
    assert not torch.equal(function(x), earlier)


def test_a_replay_writes_through_any_wrapper():
    pair = TwoTensor(torch.zeros(3, device="kiln"), torch.ones(3, device="kiln"))
    function = replayed(lambda x: pair.add_(x).b * 2, torch.ones(3, device="kiln"))
    version = pair._version
    assert function(torch.ones(3, device="kiln")).tolist() == [14] * 3
    assert (pair.a.tolist(), pair._version > version) == ([6] * 3, True)


def test_a_wrapper_that_requires_a_gradient_is_not_replayed():
    pair = TwoTensor(torch.zeros(3, device="kiln"), torch.ones(3, device="kiln")).requires_grad_()
    function = torch_kiln.compile(lambda each: (each + 1).b, is_fn_pure=True)
    function(pair)
    with pytest.warns(torch_kiln.ReplayWarning, match="wraps other tensors"):
        assert function(pair).tolist() == [2] * 3


@pytest.mark.parametrize("where", ["cpu", "kiln"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_torch_compile(name, where):
    torch.compiler.reset()
    eager = quantized(nn.Sequential(nn.Linear(64, 32), nn.ReLU()), name)
    function = torch.compile(copy.deepcopy(eager).to(where), backend="kiln", fullgraph=True)
    x = torch.randn(3, 64)
    assert_near(function(x.to(where)), eager(x))
    metrics.clear_all()
    function(x.to(where)).cpu()
    assert count("ExecuteComputation") == 1


def test_a_language_model_shares_its_quantized_embedding():
    eager = tiny_llama()
    model = copy.deepcopy(eager).to("kiln")
    for each in (eager, model):
        q.quantize_(each, CONFIGS["int8"])
        each.get_input_embeddings().weight = each.lm_head.weight
    tokens = torch.randint(512, (2, 6))
    function = replayed(model, tokens.to("kiln"))
    assert_same(function(tokens.to("kiln")).logits, eager(tokens).logits)
    assert eager.to("kiln").lm_head.weight is eager.get_input_embeddings().weight


@pytest.mark.parametrize("name", ["int8", "intx, groups"])
def test_transformers_quantizes_as_it_loads(name, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "float")
    load = transformers.LlamaForCausalLM.from_pretrained
    config = transformers.TorchAoConfig(CONFIGS[name])
    eager, model = (
        load(tmp_path / "float", device_map=where, quantization_config=config)
        for where in ("cpu", "kiln")
    )
    model.save_pretrained(tmp_path / "quantized")
    tokens = torch.randint(512, (2, 6))
    for each in (model, load(tmp_path / "quantized", device_map="kiln")):
        assert each.model.layers[0].mlp.up_proj.weight.qdata.device.type == "kiln"
        assert_same(each(tokens.to("kiln")).logits, eager(tokens).logits)


AFFINE = ao.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_affine)
QCONFIGS = {
    "per tensor": ao.default_dynamic_qconfig,
    "per channel": ao.per_channel_dynamic_qconfig,
    "affine": ao.default_dynamic_qconfig._replace(weight=AFFINE),
    "float16": ao.float16_dynamic_qconfig,
}


def dynamic_twins(*layers, name="per tensor"):
    model = nn.Sequential(*layers)
    spec = dict.fromkeys([nn.Linear, nn.ReLU, intrinsic.LinearReLU], QCONFIGS[name])
    on_device = ao.quantize_dynamic(copy.deepcopy(model).to("kiln"), spec)
    return ao.quantize_dynamic(model, spec), on_device


@pytest.mark.parametrize("name", QCONFIGS)
def test_quantize_dynamic_chooses_eagers_levels(name):
    eager, model = dynamic_twins(nn.Linear(101, 19, bias=False), name=name)
    x = torch.randn(4, 500, 101)
    # Equal ends put the zero point on a tie, and a narrow range is stretched.
    inputs = [x, x.clamp(-1, 1), x.abs(), -x.abs(), x * 1e-4, x.clamp(-1, 1) * 1e-3, x * 0]
    for each in inputs:
        same = assert_near if name == "float16" else assert_identical
        same(run_uncut(model, each), eager(each))
    assert model(x[:0].to("kiln")).shape == (0, 500, 19)
    with pytest.raises(RuntimeError, match="takes float32"):
        model(x.bfloat16().to("kiln"))


def test_quantize_dynamic_with_a_relu_and_a_hook():
    layer = intrinsic.LinearReLU(nn.Linear(16, 8), nn.ReLU())
    layer.register_forward_hook(lambda _module, _inputs, y: y + 1)
    eager, model = dynamic_twins(layer)
    x = torch.randn(5, 16)
    assert_near(run_uncut(model, x), eager(x))
    assert_near(replayed(model, x.to("kiln"))(-x.to("kiln")), eager(-x))


def test_an_old_checkpoint_of_quantize_dynamic_uses_eight_bits():
    eager, model = dynamic_twins(nn.Linear(16, 8, bias=False))
    # Larger weights could saturate the CPU's sums of pairs.
    weight = torch.quantize_per_tensor(torch.rand(8, 16) - 0.5, 0.01, 0, torch.qint8)
    eager[0].set_weight_bias(weight, None)
    state = eager.state_dict()
    state._metadata["0"]["version"] = 3
    x = torch.randn(5, 16)
    newer = eager(x)
    for each in (eager, model):
        each.load_state_dict(state)
    assert not torch.equal(eager(x), newer)
    assert_identical(model(x.to("kiln")), eager(x))


@pytest.mark.parametrize("name", QCONFIGS)
def test_quantize_dynamic_moves_and_is_saved(name):
    eager, model = dynamic_twins(nn.Linear(16, 8), name=name)
    other, loaded = dynamic_twins(nn.Linear(16, 8), name=name)
    loaded.load_state_dict(eager.state_dict())
    other.load_state_dict(saved_and_loaded(model.state_dict()))
    whole = saved_and_loaded(model, weights_only=False)
    x = torch.randn(5, 16)
    for each in (loaded, whole, copy.deepcopy(model).half(), copy.deepcopy(eager).to("kiln")):
        assert_near(run_uncut(each, x), eager(x))
    assert repr(model) == repr(eager)
    whole = saved_and_loaded(model, weights_only=False, map_location="cpu")
    for each in (other, whole, model.cpu()):
        assert type(each[0]) is dynamic.Linear
        assert torch.equal(each(x), eager(x))
    assert torch.equal(torch.jit.script(model)(x), eager(x))


def test_quantize_dynamic_leaves_a_shared_weight_on_the_device():
    eager = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
    eager[1].weight = eager[0].weight
    model = ao.quantize_dynamic(copy.deepcopy(eager).to("kiln"), inplace=True)
    tokens = torch.tensor([[1, 19]])
    assert_near(run_uncut(model, tokens), ao.quantize_dynamic(eager)(tokens))


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (nn.LSTM, torch.qint8),
        (nn.LSTM, torch.float16),
        (nn.GRU, torch.qint8),
        (nn.GRUCell, torch.qint8),
        (nn.Embedding, torch.quint8),
        (nn.EmbeddingBag, torch.quint8),
    ],
)
def test_other_modules_of_quantize_dynamic_run_on_the_cpus_kernels(make, dtype):
    eager = nn.Sequential(make(8, 8))
    model = ao.quantize_dynamic(copy.deepcopy(eager).to("kiln"), dtype=dtype)
    x = torch.randint(8, (2, 3)) if dtype is torch.quint8 else torch.randn(2, 3, 8)
    x = x[0] if make is nn.GRUCell else x
    expected = ao.quantize_dynamic(eager, dtype=dtype)(x)
    assert_identical(model(x.to("kiln") * 1), expected)
