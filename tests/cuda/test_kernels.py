import math
import re

import pytest
import torch
from torch.nn import functional

import torch_kiln
from benchmarks.gpu import values
from tests.cuda.support import gpu_count
from tests.support import EXACT, check, count, counts, integers, on, run_script, unfused

LEFT_TO_ATEN = re.compile("attention|linear|convolutions|cumulative|embedding")


def check_program(name, dtype):
    values.check(name, dtype, values.reference(name, dtype, "cpu"))


@pytest.mark.parametrize(("name", "dtype"), values.CASES)
def test_the_programs_of_gpu_check_agree_with_the_cpu(name, dtype):
    check_program(name, dtype)
    assert counts("host::") == {}
    assert LEFT_TO_ATEN.search(name) or (count("KernelLaunch") > 0 and unfused() == {})


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((40_000,), 0),
        ((3, 33_333), 1),
        ((9000, 8), 0),
        ((4001, 7), 0),
        ((50, 3, 700), (0, 2)),
        ((3, 3000, 5), 1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8])
def test_blocks_share_long_reductions(shape, dims, dtype):
    def reduce(x):
        centred = x - x.amax(dims, keepdim=True)
        return centred, centred.sum(dims), x.amin(dims), (x > 2).any(dims)

    check(reduce, integers(*shape).to(dtype), **EXACT)
    assert count("SplitReductionLaunch") > 0
    assert unfused() == {}


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 31, 32, 33, 128, 129, 516, 1023, 4100])
def test_each_size_of_group_reduces_rows_and_columns(width):
    x = integers(37, width)
    check(lambda x: (x.sum(1), x.sum(0), x.t().contiguous().sum(0), x.argmax(1)), x, **EXACT)


def test_a_row_is_loaded_by_all_before_its_leader_overwrites_it():
    def update(x, scale):
        scaled = (x - x.amax(1, keepdim=True)) * scale
        return scaled, scale.add_(1)

    for _ in range(2):  # The emulator runs warps in both orders.
        check(update, integers(2, 2000), integers(2, 1), **EXACT)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("first", range(5))
def test_views_at_any_offset(first, dtype):
    check(lambda x: x[:, first : first + 32].mul_(2), integers(5, 48).to(dtype), **EXACT)
    check(lambda x: x[first : first + 64].clone(), integers(80).to(dtype), **EXACT)


def test_more_loops_than_a_kernel_has():
    x = integers(*[2] * 11)
    check(lambda x: x.permute(*reversed(range(11))).contiguous(), x, **EXACT)
    assert unfused() == {}


@pytest.mark.parametrize("reduction", ["sum", "prod", "amax", "amin"])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int64, torch.int16, torch.int8]
)
def test_colliding_scatters_lose_nothing(reduction, dtype):
    source = torch.randint(0, 2, (600,)).mul(2).sub(1).mul(1 if reduction == "prod" else 3)
    index = torch.randint(7, (600,))
    check(
        lambda x, index, source: x.scatter_reduce(0, index, source, reduction),
        *(torch.ones(7, dtype=dtype), index, source.to(dtype)),
        **EXACT,
    )
    assert count("ScatterLaunch") == 1


@pytest.mark.parametrize("length", [3, 100])
def test_a_scatter_of_one_repeated_value_counts_each_element(length):
    def scatter(x, index, value):
        index, value = index.expand(length), value.expand(length)
        return x.scatter_add(0, index, value), x.index_put((index,), value, accumulate=True)

    check(scatter, torch.zeros(2), torch.tensor([1]), torch.ones(1), **EXACT)
    assert count("ScatterLaunch") > 0


@pytest.mark.parametrize("sizes", [(1, 16, 8), (5, 13, 7), (40, 8, 16)])
def test_int8_matmuls_of_any_size(sizes):
    left, right = (integers(*each).char() for each in (sizes[:2], sizes[1:]))
    check(torch._int_mm, left, right, **EXACT)
    assert counts("host::") == {}


def test_attention_with_a_wider_mask():
    heads = [torch.randn(1, 2, 5, 8).half() for _ in range(3)]
    check(functional.scaled_dot_product_attention, *heads, torch.randn(5, 5), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("shape", [(900,), (900, 5)])
def test_deterministic_scatters_keep_eagers_order(shape):
    def scatter(index, source):
        target = source.new_zeros(7, *shape[1:])
        return target.index_add(0, index, source), target.index_put((index,), source)

    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(2):
            check(scatter, torch.randint(7, shape[:1]), torch.randn(shape), **EXACT)
    finally:
        torch.use_deterministic_algorithms(False)
    assert count("ScatterLaunch") == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rare_arguments_need_no_libm(dtype):
    top = math.frexp(torch.finfo(dtype).max)[1] - 1
    x = (
        torch.linspace(1, 1.9, 500, dtype=dtype)
        * 2 ** torch.linspace(15, top, 500, dtype=dtype).floor()
    )
    x = torch.cat([x, -x, x.new_tensor([math.inf, math.nan, 0.0])])
    check(lambda x: (x.sin(), x.cos()), x, rtol=5 * torch.finfo(dtype).eps, atol=0)
    expected = x.new_tensor(
        [math.fmod(each, 0.375) if math.isfinite(each) else math.nan for each in x]
    )
    torch.testing.assert_close(x.to("kiln").fmod(0.375).cpu(), expected, equal_nan=True, **EXACT)


def test_random_numbers_are_the_cpu_targets():
    source = """
        torch.manual_seed(5)
        x = torch.ones(7, 9).to(torch_kiln.device())
        print(torch.rand_like(x).tolist(), torch.dropout(x, 0.5, True).tolist())
    """
    assert run_script(source).stdout == run_script(source, KILN_TARGET="cpu").stdout


def test_an_unlowered_random_operator_follows_the_seed(device):
    def draw(seed):
        torch.manual_seed(seed)
        return torch.empty(50, device=device).geometric_(0.3).tolist()

    assert draw(1) == draw(1) != draw(2)
    assert counts("host::") == {}


def test_new_sizes_and_scalars_compile_nothing(device):
    def run(rows, width, scale):
        x = torch.randn(rows, width)
        check(lambda x: functional.layer_norm((x * scale).tanh(), (width,)).softmax(1).sum(0), x)

    run(8, 64, 2.0)
    compiled = count("KernelCompile")
    for arguments in ((3, 7, 0.5), (3000, 12, 1.5), (2, 20_000, 3.0)):
        run(*arguments)
    assert count("KernelCompile") == compiled


def test_the_disk_cache_serves_both_targets(tmp_path):
    source = """
        print(torch.ones(9).to(torch_kiln.device()).exp().sum().item())
        print(*map(torch_kiln.metrics.counter_value, ("KernelCompile", "PersistentCacheHit")))
    """
    seen = [
        run_script(source, KILN_CACHE_DIR=tmp_path, KILN_TARGET=target).stdout.split()
        for target in ("cuda", "cpu", "cuda")
    ]
    assert [each[1:] for each in seen] == [["1", "None"], ["1", "None"], ["None", "1"]]
    assert [float(each[0]) for each in seen] == pytest.approx([9 * math.e] * 3)


def test_a_kernel_outlives_the_cache_until_it_has_run(device):
    x = on(device, torch.arange(5.0))
    result = x.cosh() * 3
    torch_kiln.sync()
    unloads = gpu_count("unloads")
    torch_kiln.runtime.clear_cache()
    torch.testing.assert_close(result.cpu(), torch.arange(5.0).cosh() * 3)
    assert gpu_count("unloads") > unloads


@pytest.mark.parametrize(
    ("dtype", "operator"), [(torch.float32, "efficient"), (torch.float16, "flash")]
)
def test_attention_is_pytorchs_cuda_operator(dtype, operator):
    names = [f"aten::_scaled_dot_product_{operator}_attention{end}" for end in ("", "_backward")]
    before = list(map(gpu_count, names))
    check_program("causal attention", dtype)
    assert list(map(gpu_count, names)) == [each + 1 for each in before]
