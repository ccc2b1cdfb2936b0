"""Matmuls with int8 and int4 operands. Their values are chosen so that every sum is exact."""

import itertools

import pytest
import torch

import torch_kiln
from tests.support import (
    EXACT,
    assert_same,
    check,
    count,
    integers,
    on,
    peak_bytes,
    run_python,
    unfused,
)
from tests.test_half_precision import ODD_LAYOUTS
from tests.test_handwritten_kernels import MATMUL_SIZES

REAL = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
ROWS = (1, 2, 3, 5, 70)


def any_bytes(like, dtype=torch.int8):
    return torch.empty_like(like, dtype=dtype).random_(torch.iinfo(dtype).min, None)


def powers_of_two(*sizes):
    return 2.0 ** torch.randint(-2, 1, sizes)


def check_weights(matmul, real_weights, dtype, *arguments):
    device = torch_kiln.device()
    arguments = on(device, arguments)
    for rows in ROWS:
        x = integers(rows, real_weights.shape[1])
        expected = (x @ real_weights.T).to(dtype)
        assert_same(matmul(x.to(device, dtype), *arguments), expected, **EXACT)
    assert not unfused()
    assert count("ShapeProbe") == 0


@pytest.mark.parametrize("left_dtype", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize(("rows", "k", "columns"), [*MATMUL_SIZES[:-1], (30, 2204, 70)])
def test_integer_matmuls_in_every_layout(device, left_dtype, rows, k, columns):
    for make_left, make_right in itertools.product(ODD_LAYOUTS.values(), repeat=2):
        left, view_left = make_left(rows, k)
        right, view_right = make_right(k, columns)
        left, right = any_bytes(left, left_dtype), any_bytes(right)
        expected = (view_left(left).double() @ view_right(right).double()).int()
        actual = torch._int_mm(view_left(left.to(device)), view_right(right.to(device)))
        assert_same(actual, expected)
    assert not unfused()


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("left", "dtype"), [(-128, torch.int8), (255, torch.uint8)])
def test_integer_matmuls_are_exact_where_floats_are_not(device, rows, left, dtype):
    x = torch.full((rows, 9001), left, dtype=dtype, device=device)
    weight = torch.full((20, 9001), -127, dtype=torch.int8, device=device)
    assert torch._int_mm(x, weight.T).unique().tolist() == [left * -127 * 9001]


def test_scales_share_an_integer_matmuls_launch():
    inputs = integers(30, 64).char(), integers(64, 40).char(), torch.rand(30, 1), torch.rand(40)
    check(lambda x, w, down, across: torch._int_mm(x, w) * down * across, *inputs, **EXACT)
    assert count("KernelLaunch") == 1


@REAL
@pytest.mark.parametrize(("columns", "k"), [(7, 16), (100, 592)])
def test_int8_weights(dtype, columns, k):
    weights, scales = any_bytes(torch.empty(columns, k)), powers_of_two(columns)
    real = weights * scales[:, None]
    check_weights(torch._weight_int8pack_mm, real, dtype, weights, scales.to(dtype))


@REAL
@pytest.mark.parametrize(("columns", "groups", "group"), [(7, 3, 5), (70, 9, 32), (21, 9, 300)])
def test_int8_weights_in_groups(dtype, columns, groups, group):
    torch_kiln.device()
    matmul = torch.ops._kiln._grouped_int8_mm
    weights = any_bytes(torch.empty(columns, groups * group))
    scales, zeros = powers_of_two(groups, columns).T, any_bytes(torch.empty(columns, groups))
    real = (weights.view(columns, groups, group).float() - zeros[..., None]) * scales[..., None]
    x = integers(3, groups * group)
    assert_same(matmul(x, weights, scales, zeros), x @ real.flatten(1).T, **EXACT)
    check_weights(matmul, real.flatten(1), dtype, weights, scales.to(dtype), zeros)


@REAL
@pytest.mark.parametrize(
    ("columns", "k", "group"), [(16, 32, 32), (176, 320, 64), (96, 2304, 256), (640, 128, 32)]
)
def test_int4_weights(dtype, columns, k, group):
    nibbles = torch.randint(16, (columns, k), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    scales, zeros = powers_of_two(k // group, columns), integers(k // group, columns)
    real = (nibbles.view(columns, -1, group) - 8) * scales.T[..., None] + zeros.T[..., None]
    both = torch.stack([scales, zeros], 2)
    matmul = torch.ops.aten._weight_int4pack_mm_for_cpu
    x = integers(3, k)
    assert_same(matmul(x, packed, group, both), x @ real.flatten(1).T, **EXACT)
    check_weights(matmul, real.flatten(1), dtype, packed, group, both.to(dtype))


def test_int4_weights_as_aten_packs_them_for_avx2():
    selection = (f"{__file__}::test_int4_weights", "-p", "no:cacheprovider")
    result = run_python("-m", "pytest", "-q", *selection, ATEN_CPU_CAPABILITY="avx2")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("rows", [1, 100])
def test_no_copy_of_a_quantized_weight_is_stored_or_kept(device, rows):
    x = torch.ones(rows, 2048, device=device)
    weights = torch.ones(256, 2048, dtype=torch.int8, device=device)
    nibbles = weights[:, ::2].to(torch.uint8).contiguous()
    scales = torch.ones(64, 256, 2, device=device)
    matmuls = [
        lambda: x @ weights.T.float(),
        lambda: torch._weight_int8pack_mm(x, weights, x[0, :256]),
        lambda: torch._int_mm(weights[:rows], weights.T),
        lambda: torch.ops.aten._weight_int4pack_mm_for_cpu(x, nibbles, 32, scales),
    ]
    for matmul in matmuls * 5:
        assert peak_bytes(lambda: matmul().cpu()) < weights.nbytes / 4  # noqa: B023
    assert count("PackedWeight") == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: torch._int_mm(x, w.T), "int8"),
        (lambda x, w: torch._int_mm(w, w), "match|cannot be multiplied"),
        (lambda x, w: torch._weight_int8pack_mm(x, w, x[0, :5]), "size"),
        (lambda x, w: torch.ops._kiln._grouped_int8_mm(x, w, x[:, :5], w[:, :5]), "into groups"),
        (lambda x, w: torch.ops.aten._weight_int4pack_mm_for_cpu(x, w.byte(), 32, x), "K/2"),
    ],
)
def test_bad_arguments_raise_at_the_call(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(*on(device, (torch.ones(16, 32), torch.ones(16, 32, dtype=torch.int8))))
