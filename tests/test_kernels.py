"""What fuses, and the numbers that kernels give."""

import math

import pytest
import torch
from torch.nn import functional

import torch_kiln
from tests.fuzz.machine import Bindings, Machine
from tests.fuzz.programs import run
from tests.support import assert_identical, assert_same, check, count, fusion, run_python, unfused
from torch_kiln import metrics
from torch_kiln._extension import core

ISAS = ["baseline", "avx2", "avx512"]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

ONE_KERNEL = {
    "pointwise with two results": lambda x, w: ((y := x * w).tanh() + 1, y > 0),
    "mixed dtypes": lambda x, w: ((x.bfloat16() * 2).double() > w).int() + 1,
    "softmax": lambda x, w: (x * w).masked_fill(x < -1, -1e9).softmax(-1) * 2,
    "layer norm": lambda x, w: functional.gelu(functional.layer_norm(x + 1, w.shape, w, w)),
    "rms norm": lambda x, w: functional.rms_norm(x, w.shape, w),
    "batch norm": lambda x, w: functional.batch_norm(x, None, None, training=True).relu(),
    "column sum": lambda x, w: (x * x).sum((0, 1)) * w,
    "mean squared error": lambda x, w: functional.mse_loss(x * w, x),
    "through a reshape": lambda x, w: (x * w).view(-1, 37).exp().flatten() + 1,
    "through a transpose": lambda x, w: (x * w).transpose(0, 2).sin(),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel(name):
    check(ONE_KERNEL[name], torch.randn(3, 5, 37), torch.randn(37))
    assert (count("KernelLaunch"), unfused()) == (1, {})


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_an_update_is_one_pass_over_each_parameter(kind, foreach, device):
    parameters = [torch.randn(size).to(device) for size in ((70, 3), (5,), (2, 2, 2))]
    optimizer = kind(parameters, weight_decay=0.1, foreach=foreach)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape).to(device)
        metrics.clear_all()
        optimizer.step()
        assert (count("KernelLaunch"), unfused()) == (len(parameters), {})


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_operator_rounds_as_if_it_were_alone(dtype):
    def function(x, y):
        return ((x * y + x) / y - x * x).abs()

    check(function, torch.randn(999).to(dtype), torch.randn(999).to(dtype), rtol=0, atol=0)
    assert count("KernelLaunch") == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "expm1",
        "log",
        "log1p",
        "tanh",
        "erf",
        "sin",
        "cos",
        "sigmoid",
        "sqrt",
        "relu",
        "round",
    ],
)
def test_special_values(name, dtype, device):
    limits = torch.finfo(dtype)
    magnitudes = [0, limits.tiny / 4, limits.tiny, 1, 88.5, 1e4, limits.max, math.inf, math.nan]
    x = torch.tensor(magnitudes, dtype=dtype)
    x = torch.cat([x, -x])
    function = getattr(torch, name)
    result, exact = function(x.to(device)).cpu(), function(x.double()).to(dtype)
    assert_same(result, exact, rtol=4 * limits.eps, atol=4 * limits.eps * limits.tiny)
    assert_identical((result.isnan(), result.isinf()), (function(x).isnan(), function(x).isinf()))
    is_number = ~result.isnan()
    assert_identical(result.signbit()[is_number], function(x).signbit()[is_number])
    assert unfused() == {}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_integers_wrap_and_divide_as_in_eager(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min + 1, -7, -1, 1, 7, limits.max], dtype=dtype)
    check(lambda x, y: (x * y, x + y, x // y, x % y, x.fmod(y), x.abs(), x**y), x[:, None], x)
    lowest = torch.tensor([limits.min], dtype=dtype).to(torch_kiln.device())
    assert ((lowest // -1).item(), (lowest % -1).item()) == (limits.min, 0)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (100_000, 20)])
def test_long_sums_are_as_accurate_as_eagers_on_any_number_of_threads(shape, device):
    x, threads = torch.rand(shape) + 100, torch.get_num_threads()
    result = x.to(device).sum(0).cpu()
    exact = x.double().sum(0)
    assert ((result - exact).abs() <= (x.sum(0) - exact).abs()).all()
    torch.set_num_threads(threads + 3)
    assert_identical(x.to(device).sum(0), result)
    torch.set_num_threads(threads)


def test_addmm_with_beta_0_ignores_nan():
    nans, x = torch.full((3, 3), math.nan), torch.randn(3, 3)
    for beta in (1, 0, 0.5):
        check(lambda nans, x, beta=beta: torch.addmm(nans, x, x, beta=beta), nans, x)


def test_without_fusion_aten_runs_every_node():
    with fusion(False):
        check(lambda x: (x * 2).softmax(0), torch.randn(5), rtol=0, atol=0)
    assert (count("KernelLaunch"), unfused()) == (0, {"mul": 1, "_softmax": 1})


@pytest.mark.parametrize("isa", ISAS[: ISAS.index(core.host_isa()) + 1])
def test_random_programs_on_each_instruction_set(isa):
    arguments = ("--programs", "400", "--seed", str(ISAS.index(isa)))
    # A cap would take the host's instructions for bfloat16 and int8 away.
    cap = "" if isa == core.host_isa() else isa
    result = run_python("-m", "tests.fuzz", *arguments, KILN_MAX_ISA=cap)
    assert result.stdout.startswith("400 programs agree"), result.stderr
    # Kernels, Winograd's method, packed weights, the verifier and replays all ran.
    assert " 0 " not in result.stdout


@pytest.mark.parametrize(
    "name", ["multiply_narrow", "multiply_cast", "multiply_quantized", "attend_to_cache"]
)
def test_the_fuzzers_matmuls_are_kilns_own(name, device):
    for choices in range(20):
        refused, _, _ = run([(name, choices)], Machine(device, Bindings((3, 17, 33), choices)))
        assert (refused, unfused()) == ([], {})


def test_the_fuzzer_has_casts_that_fold_into_matmuls_and_casts_that_do_not(device):
    def launches(choices):
        metrics.clear_all()
        run([("multiply_cast", choices)], Machine(device, Bindings((3, 17, 33), choices)))
        return count("KernelLaunch")

    assert {launches(choices) for choices in range(20)} >= {1, 2}


def test_the_fuzzer_writes_to_weights_that_are_packed(device):
    def is_packed_twice(choices):
        metrics.clear_all()
        run([("reuse_weight", choices)], Machine(device, Bindings((3, 17, 33), choices)))
        return count("PackedWeight") > 1 and count("PackedWeightDrop") > 0

    assert any(map(is_packed_twice, range(40)))


def run_tests(isa, files, selection):
    arguments = ("-q", "-p", "no:cacheprovider", "-k", selection)
    paths = (f"tests/test_{name}.py" for name in files)
    result = run_python("-m", "pytest", *arguments, *paths, KILN_MAX_ISA=isa)
    assert result.returncode == 0, result.stdout


MATMUL_FILES = ("half_precision", "quantized_matmuls", "packed_weights")
# These are slow, and reach no loop that the others do not.
MATMUL_SELECTION = "not (stale_copy or numpy_may_write or training_packs or as_aten_packs)"


@pytest.mark.parametrize("isa", ISAS[: ISAS.index(core.host_isa())])
def test_this_file_and_the_models_on_each_lesser_instruction_set(isa):
    files = (
        "kernels",
        "short_rows",
        "models",
        "handwritten_kernels",
        "attention",
        "winograd",
        *MATMUL_FILES,
    )
    selection = "not instruction_set and not the_fuzzer and not pretrained and not resnet"
    run_tests(isa, files, f"{selection} and {MATMUL_SELECTION}")


@pytest.mark.parametrize("isa", ["avx2_vnni", "avx512"][: ISAS.index(core.host_isa())])
def test_matmuls_on_each_instruction_set_with_other_extensions(isa):
    run_tests(isa, MATMUL_FILES, MATMUL_SELECTION)


SCALARS = [0, -1, 255, 256, -129, 2**31, True, 0.1, -0.0, 1e5, 1e-8, 1e39, math.inf, math.nan]
WITH_A_SCALAR = {
    **{
        name: getattr(torch, name) for name in ("add", "mul", "div", "remainder", "eq", "clamp_min")
    },
    "fill": lambda x, scalar: x.clone().fill_(scalar),
    "alpha": lambda x, scalar: torch.add(x, x, alpha=scalar),
    "where": lambda x, scalar: torch.where(x > 0, x, scalar),
    "0-d": lambda x, scalar: x * torch.tensor(scalar).to(x.device),
}


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int8, torch.uint8, torch.bool])
@pytest.mark.parametrize("name", WITH_A_SCALAR)
def test_scalars_at_the_edge_of_a_dtype_give_eagers_value_or_error(name, dtype, device):
    x = torch.tensor([0, 1, -1, 5, 127, -128, 255, 60000] * 8).to(dtype)
    for scalar in SCALARS:
        try:
            expected = WITH_A_SCALAR[name](x, scalar)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                WITH_A_SCALAR[name](x.to(device), scalar).cpu()
        else:
            assert_same(WITH_A_SCALAR[name](x.to(device), scalar), expected)


@pytest.mark.parametrize("sizes", [(3000, 70), (5, 30, 40, 19), (600, 3, 2, 33)], ids=str)
def test_threads_share_the_rows_of_long_narrow_columns(sizes):
    def normalize(x, weight):
        images = x[..., 1:, :].movedim(-1, 1)
        output = torch.nn.functional.batch_norm(images, None, None, weight, training=True)
        grads = torch.autograd.grad(output, (x, weight), images.detach().sign())
        return output, grads, x.flatten(0, -2).max(0), (x > 0).flatten(0, -2).sum(0)

    inputs = torch.randn(sizes).double(), torch.randn(sizes[-1]).double()
    check(normalize, *(each.requires_grad_() for each in inputs))


def test_batch_norms_gradient_in_a_layout_that_eager_mistakes(device):
    def formula(x):
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
        return (x - mean) / (variance + 1e-5).sqrt()

    def gradient(normalize, place):
        x = data.to(place).as_strided(grad.shape, (12, 1, 1, 6)).requires_grad_()
        return torch.autograd.grad(normalize(x), x, grad.to(place))

    data, grad = torch.randn(120), torch.randn(10, 6, 1, 2)
    actual = gradient(lambda x: functional.batch_norm(x, None, None, training=True), device)
    assert_same(actual, gradient(formula, "cpu"))


@pytest.mark.parametrize("sizes", [(65, 200), (3, 130, 70), (1000, 65)], ids=str)
def test_a_transposing_kernel_covers_every_tile(sizes):
    check(lambda x: (x.mT.contiguous(), x.new_zeros(x.mT.shape).add_(x.mT)), torch.randn(sizes))


@pytest.mark.parametrize("sizes", [(7, 5, 3), (3, 2, 301, 5), (2001, 33, 9)], ids=str)
def test_threads_share_a_pointwise_kernels_outer_loops_at_any_row(sizes):
    inputs = torch.randn(sizes), torch.randn(*sizes[:-1], 1), torch.randn(sizes[-2:])
    threads = torch.get_num_threads()
    torch.set_num_threads(7)
    check(lambda x, scale, shift: x * scale + shift, *inputs, rtol=0, atol=0)
    torch.set_num_threads(threads)
