"""Matmuls and lookups with torchao's weights, which stay quantized.

`library` is the module of torchao that defines the weight's class. A function returns None for a
call that torchao handles equally well, or for which torchao should raise its own error.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# With more rows than this, one more pass over a weight costs less than one over the result.
_FEW_ROWS = 32


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)


def _finish(rows: Tensor, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = rows.view(*x.shape[:-1], rows.shape[1])
    return (y if bias is None else (y + bias).to(y.dtype)).to(dtype)


def _prescaled(x: Tensor, weight: Any) -> Tensor:
    return x if weight.act_pre_scale is None else x * weight.act_pre_scale


def _matmul_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("kiln") if torch.is_autocast_enabled("kiln") else x.dtype


def _has_grouped_matmul(x: Tensor, weight: Any) -> bool:
    zeros = weight.zero_point
    return (
        x.dtype in _FLOATS
        and not (x.requires_grad and torch.is_grad_enabled())
        and weight.block_size[0] == 1
        and (zeros is None or zeros.dtype is torch.int8)
    )


def _grouped_matmul(x: Tensor, weight: Any) -> Tensor:
    scales, zeros = weight.scale, weight.zero_point
    if zeros is None:
        zeros = torch.zeros_like(scales, dtype=torch.int8)
    rows = _as_rows(x).to(_matmul_dtype(x))
    product: Tensor = torch.ops._kiln._grouped_int8_mm(rows, weight.qdata, scales, zeros)
    return product


def shape_of_grouped_matmul(rows: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])


def _quantize_symmetrically(rows: Tensor, is_per_row: bool, limit: int) -> tuple[Tensor, Tensor]:
    """Bitwise equal to torchao's result, from one reduction instead of two."""
    # A separate `abs` would fuse into the matmul before it, which would store both results.
    largest = torch.linalg.vector_norm(rows, torch.inf, 1 if is_per_row else None, keepdim=True)
    scales = (largest / (limit + 0.5)).clamp_min(torch.finfo(torch.float32).eps).float()
    levels = (rows * scales.reciprocal()).round().clamp(-limit - 1, limit)
    return levels.to(torch.int8), scales


def _quantize_input(library: Any, x: Tensor, weight: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Rows of int8, with a column of scales and, if they are asymmetric, one of zero points."""
    options = weight.act_quant_kwargs
    is_per_row = options.granularity == library.PerRow()
    if (
        weight.act_quant_scale is None
        and options.mapping_type is library.MappingType.SYMMETRIC
        and (is_per_row or type(options.granularity).__name__ == "PerTensor")
    ):
        limit = 63 if options.reduce_range else 127
        return *_quantize_symmetrically(_as_rows(x), is_per_row, limit), None
    # A configuration's calibrated numbers stay where the user made them.
    calibrated = (weight.act_quant_scale, weight.act_quant_zero_point)
    given = (None if each is None else each.to(x.device) for each in calibrated)
    quantized = library._choose_quant_func_and_quantize_tensor(x, options, *given)
    scales = quantized.scale.reshape(-1, 1)
    is_shifted = options.mapping_type is library.MappingType.ASYMMETRIC
    return (
        _as_rows(quantized.qdata),
        scales.float() if scales.dtype is torch.float16 else scales,
        quantized.zero_point.reshape(-1, 1) if is_shifted else None,
    )


def _matmul_and_sums(rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """An extra row of ones gives the weight's row sums. Cached sums could go stale."""
    ones = rows.new_ones(1, rows.shape[1])
    if len(rows) > _FEW_ROWS:
        sums = torch._int_mm(ones, weight.t())
        return torch._int_mm(rows, weight.t()), sums
    both = torch._int_mm(torch.cat([rows, ones]), weight.t())
    return both[:-1], both[-1:]


def _integer_matmul(library: Any, x: Tensor, weight: Any, dtype: torch.dtype) -> Tensor:
    """It rounds where torchao does on the CPU, so the results are bitwise equal."""
    rows, scales, zeros = _quantize_input(library, x.detach(), weight)
    if zeros is None:
        y = (torch._int_mm(rows, weight.qdata.t()).to(scales.dtype) * scales).to(dtype)
    else:
        product, sums = _matmul_and_sums(rows, weight.qdata)
        shift = zeros.to(scales.dtype) * scales * sums.to(scales.dtype)
        y = (product.to(scales.dtype) * scales).to(dtype) - shift.to(dtype)
    result: Tensor = y * weight.scale.flatten()
    return result


def int8_linear(library: Any, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
    if weight.act_quant_kwargs is not None and x.dtype in _FLOATS:
        return _finish(
            _integer_matmul(library, _prescaled(x, weight), weight, x.dtype), x, bias, x.dtype
        )
    if weight.block_size[1] < weight.shape[1] and _has_grouped_matmul(x, weight):
        return _finish(_grouped_matmul(_prescaled(x, weight), weight), x, bias, x.dtype)
    return None


def intx_linear(library: Any, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
    is_matched = x.dtype is weight.dtype or torch.is_autocast_enabled("kiln")
    if weight.activation_quantization == "int8_asym_per_token":
        # No gradient passes through this.
        x = x.detach()
    elif weight.activation_quantization is not None:
        return None
    if not (is_matched and _has_grouped_matmul(x, weight)):
        return None
    if weight.activation_quantization is not None:
        x = library._apply_int8_act_asym_per_token_quant_dequant(x)
    return _finish(_grouped_matmul(x, weight), x, bias, _matmul_dtype(x))


def int4_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
    if weight.act_mapping_type is not None:
        raise NotImplementedError(
            "kiln: Int8DynamicActivationInt4WeightConfig runs on the CPU only. Use"
            " PrototypeInt4WeightOnlyConfig or Int8DynamicActivationIntxWeightConfig"
        )
    x = _prescaled(x, weight)
    product = torch.ops.aten._weight_int4pack_mm_for_cpu(
        _as_rows(x).contiguous(), weight.qdata, weight.block_size[1], weight.scale_and_zero
    )
    return _finish(product[:, : weight.shape[0]], x, bias, x.dtype)


def embedding(indices: Tensor, weight: Any, max_norm: float | None, norm: float) -> Tensor | None:
    """Only the rows that are looked up are dequantized."""
    if weight.dim() != 2 or weight.block_size[0] not in (1, weight.shape[0]):
        return None
    count, width = weight.shape
    groups = width // weight.block_size[1]

    def gather(table: Tensor) -> Tensor:
        rows = torch.embedding(table.expand(count, -1), indices)
        return rows.view(*indices.shape, groups, table.shape[1] // groups)

    levels = gather(weight.qdata).to(weight.dtype)
    if weight.zero_point is not None:
        levels = levels - gather(weight.zero_point).to(weight.dtype)
    rows = (levels * gather(weight.scale)).to(weight.dtype).flatten(-2)
    if max_norm is None:
        return rows
    places = torch.arange(indices.numel(), device=rows.device).view(indices.shape)
    return functional.embedding(places, rows.view(-1, width), max_norm=max_norm, norm_type=norm)
