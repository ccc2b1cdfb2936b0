"""Rows as unsigned codes. A weight is its code times the row's scale, plus the row's bias."""

import torch
from torch import Tensor

BITS = {torch.int8: 8, torch.int4: 4}  # type: ignore[attr-defined]


def quantize(weights: Tensor, bits: int, name: str, first_row: int) -> list[Tensor]:
    """The rows' scales, biases and codes. The last two arguments are for the error."""
    weights = weights.to("cpu", torch.float32)
    levels = 2**bits - 1
    bias, most = weights.aminmax(dim=1)
    scale = (most - bias) / levels
    if unfit := (~(scale * levels + bias).isfinite()).nonzero().tolist():
        raise ValueError(
            f"{name} cannot be quantized: the range of row {first_row + unfit[0][0]} is not finite"
        )
    steps = (weights - bias[:, None]) / torch.where(scale > 0, scale, 1)[:, None]
    codes = steps.round_().clamp_(0, levels).to(torch.uint8)
    if bits == 4:
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return [scale, bias, codes]


def dequantize(scale: Tensor, bias: Tensor, codes: Tensor, bits: int, dim: int) -> Tensor:
    """The same bits that a lookup reads."""
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, :dim]
    return codes.float().mul_(scale[:, None]).add_(bias[:, None])
