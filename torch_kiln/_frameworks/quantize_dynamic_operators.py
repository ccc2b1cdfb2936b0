"""The arithmetic of a dynamically quantized Linear, with the levels that FBGEMM chooses."""

import torch
from torch import Tensor

# FBGEMM's, as a float32.
_SMALLEST_SCALE = 6.099999882280827e-05


def _scale_and_zero(rows: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """They map the range of the whole input, and zero, onto the levels from 0 to `top`."""
    low, high = rows.amin().clamp_max(0), rows.amax().clamp_min(0)
    exact = (high.double() - low.double()) / top
    # A range that is too small is scaled up around zero.
    widening = (torch.full_like(low, _SMALLEST_SCALE) / exact.float()).clamp_min(1)
    scale = exact.clamp_min(_SMALLEST_SCALE)
    zero = (-(low * widening).double() / scale).round().clamp(0, top)
    return scale.float(), zero.float().where(widening < torch.inf, 0)


def matmul(rows: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, top: int) -> Tensor:
    if rows.numel() == 0:
        return rows.new_zeros(len(rows), len(weight))
    scale, zero = _scale_and_zero(rows, top)
    centred = (rows * scale.reciprocal()).round().clamp(-zero, 255 - zero)
    if top == 127:
        # A 7-bit value minus its zero point fits in int8, so the weight's row sums are not needed.
        sums = torch._int_mm(centred.to(torch.int8), weight.t())
    else:
        shift = (128 - zero).int() * weight.sum(1, dtype=torch.int32)
        sums = torch._int_mm((centred + (zero - 128)).to(torch.int8), weight.t()) + shift
    if zeros is not None:
        sums = sums - centred.sum(1, keepdim=True, dtype=torch.int32) * zeros
    return sums.float() * (scale * scales)
