"""Families of distributions that world models need, for `TensorDistribution` or on their own."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    Distribution,
    Normal,
    OneHotCategorical,
    constraints,
    register_kl,
)
from torch.distributions.utils import broadcast_all
from torch.nn.functional import softplus

from torch_kiln._frames import inline_only

inline_only()

# Expectations under a normal are split into a part with a closed form, and a smooth remainder that
# vanishes beyond _REACH. The trapezoid rule then needs the same few points at any scale.
_REACH = 14.0
_DEVIATIONS = 7.0
_POINTS = 64


class TanhNormal(Distribution):
    """The tanh of a normal variable."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.interval(-1.0, 1.0)
    has_rsample = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    def _normal(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "TanhNormal":
        loc, scale = self.loc.expand(batch_shape), self.scale.expand(batch_shape)
        return TanhNormal(loc, scale, self._validate_args)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._normal().rsample(tuple(sample_shape)).tanh()

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        # A sample can round to 1, whose atanh is infinite.
        limit = 1 - torch.finfo(value.dtype).eps / 2
        unsquashed = value.clamp(-limit, limit).atanh()
        log_density: Tensor = self._normal().log_prob(unsquashed)
        return log_density - _log_slope(unsquashed)

    def entropy(self) -> Tensor:
        closed_form = -2 * _mean_abs(self.loc, self.scale.square() + 1) + 2 * math.log(2)
        remainder = self._expectation(
            lambda x: _log_slope(x) + 2 * _mean_abs(x, torch.ones_like(x)) - 2 * math.log(2)
        )
        entropy: Tensor = self._normal().entropy()
        return entropy + closed_form + remainder

    @property
    def mean(self) -> Tensor:
        closed_form = torch.erf(self.loc * torch.rsqrt(2 * self.scale.square() + 1))
        return closed_form + self._expectation(lambda x: x.tanh() - x.erf())

    @property
    def mode(self) -> Tensor:
        """The tanh of the normal's mode, which is a policy's usual deterministic action."""
        return self.loc.tanh()

    def _expectation(self, remainder: Callable[[Tensor], Tensor]) -> Tensor:
        dtype = torch.promote_types(self.loc.dtype, torch.float32)
        loc, scale = self.loc.to(dtype).unsqueeze(-1), self.scale.to(dtype).unsqueeze(-1)
        low = ((-_REACH - loc) / scale).detach().clamp(-_DEVIATIONS, _DEVIATIONS)
        high = ((_REACH - loc) / scale).detach().clamp(-_DEVIATIONS, _DEVIATIONS)
        step = (high - low) / _POINTS
        noise = low + step * (torch.arange(_POINTS, dtype=dtype, device=loc.device) + 0.5)
        weights = step * torch.exp(-0.5 * noise.square()) / math.sqrt(2 * math.pi)
        return (weights * remainder(loc + scale * noise)).sum(-1).to(self.loc.dtype)


def _log_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)²), without the cancellation."""
    return 2 * (math.log(2) - x.abs() - softplus(-2 * x.abs()))


def _mean_abs(loc: Tensor, variance: Tensor) -> Tensor:
    """The mean absolute value of a normal variable."""
    width = torch.sqrt(2 * variance)
    ratio = loc / width
    return loc * ratio.erf() + width * torch.exp(-ratio.square()) / math.sqrt(math.pi)


@register_kl(TanhNormal, TanhNormal)  # type: ignore[untyped-decorator]
def _kl_of_tanh_normals(p: TanhNormal, q: TanhNormal) -> Tensor:
    """That of the normals, since tanh is invertible."""
    log_ratio = p.scale.log() - q.scale.log()
    distance = (p.loc - q.loc) / q.scale
    return 0.5 * ((2 * log_ratio).expm1() + distance.square()) - log_ratio


class StraightThroughOneHot(OneHotCategorical):
    """One-hot samples that carry the gradient of the probabilities.

    It draws by the Gumbel-max trick, which compilers fuse, where PyTorch's calls `multinomial`.
    """

    has_rsample = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        # The base class would validate its inner distribution whatever `validate_args` says.
        self._categorical = Categorical(probs, logits, validate_args=False)
        shape = self._categorical.param_shape
        Distribution.__init__(self, shape[:-1], shape[-1:], validate_args=validate_args)

    def expand(
        self, batch_shape: Sequence[int], _instance: object = None
    ) -> "StraightThroughOneHot":
        expanded: StraightThroughOneHot = OneHotCategorical.expand(
            self, batch_shape, object.__new__(type(self))
        )
        return expanded

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        probs = self.probs.detach()
        shape = self._extended_shape(tuple(sample_shape))
        dtype = torch.promote_types(probs.dtype, torch.float32)
        uniform = torch.rand(shape, dtype=dtype, device=probs.device)
        # At 0 the wait would be infinite, and a certain class could lose to an impossible one.
        wait = -uniform.clamp(min=torch.finfo(dtype).tiny).log()
        winner = (probs / wait).argmax(-1, keepdim=True)
        return (winner == torch.arange(shape[-1], device=probs.device)).to(probs.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())
