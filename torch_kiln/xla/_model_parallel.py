"""`core.functions`: layers that span the replicas.

Unlike `xla_model`'s, these collectives take every replica to compute the same loss, so their
gradients need no communication.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torch_kiln.xla import _collectives
from torch_kiln.xla._replicas import Groups, global_ordinal, world_size


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, reduce_type: str, scale: float, groups: Groups) -> Tensor:
        result = _collectives.reduced(reduce_type, input, groups)
        ctx.kind, ctx.scale = reduce_type, scale
        if reduce_type != "sum":
            ctx.save_for_backward(input, result)
        return result if scale == 1 else (result * scale).to(result.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradients[0] * ctx.scale
        if ctx.kind == "mul":
            own, result = ctx.saved_tensors
            gradient = torch.where(own == 0, 0, gradient * result / own)
        elif ctx.kind != "sum":
            own, result = ctx.saved_tensors
            gradient = torch.where(own == result, gradient, 0)
        return gradient, None, None, None


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int) -> Any:
        ctx.dim = dim
        return _collectives.all_gather(input, dim)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0].tensor_split(world_size(), ctx.dim)[global_ordinal()], None


class AllReduceSumLayer:
    @staticmethod
    def apply(x: Tensor) -> Tensor:
        return _collectives.reduced("sum", x)


def all_reduce(reduce_type: str, value: Tensor, scale: float = 1.0, groups: Groups = None) -> Any:
    return AllReduce.apply(value, reduce_type, scale, groups)


def all_gather(value: Tensor, dim: int = 0) -> Any:
    return AllGather.apply(value, dim)


def distributed_mm(w: Tensor, x: Tensor, split: int = 1) -> Tensor:
    """`W @ x`, where each replica has its own `x`, and `w` is its share of the columns of W."""
    if x.size(0) != w.size(1) * world_size():
        raise ValueError(f"x needs {w.size(1) * world_size()} rows, but has {x.size(0)}")

    def multiply(columns: Tensor) -> Any:
        rows = all_gather(columns, 1).tensor_split(world_size())[global_ordinal()]
        return all_reduce("sum", w @ rows).tensor_split(world_size(), 1)[global_ordinal()]

    return torch.cat([multiply(each) for each in x.tensor_split(split, 1)], 1)


class SyncBatchNorm(nn.Module):
    """As in PyTorch/XLA, the running variance is the biased one."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.running_mean = nn.Buffer(torch.zeros(num_features))
        self.running_var = nn.Buffer(torch.ones(num_features))

    def forward(self, batch: Tensor) -> Tensor:
        if batch.ndim < 2 or batch.size(1) != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, got {batch.shape}")
        last = batch.movedim(1, -1)
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean, variance = _moments(last.flatten(0, -2).to(mean.dtype))
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(variance.detach(), self.momentum)
        result = (last - mean) * (self.weight * torch.rsqrt(variance + self.eps)) + self.bias
        return result.to(batch.dtype).movedim(-1, 1)


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Over all replicas' rows, which may differ in number, from one collective."""
    own_variance, own_mean = torch.var_mean(rows, 0, correction=0)
    own = torch.stack([torch.full_like(own_mean, len(rows)), own_mean, own_variance])
    counts, means, variances = _collectives.all_gather(own[None]).unbind(1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)
