"""Mixed precision, and optimizers that skip a step without reading a value on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_Settings = dict[str, Any]


def autocast(
    device: torch.device | str | None,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    cache_enabled: bool = True,
) -> torch.autocast:
    return torch.autocast("kiln", dtype or torch.bfloat16, enabled, cache_enabled)


class _SyncFree(torch.optim.Optimizer):
    """Computes each update, and keeps the old values where `found_inf` is set.

    So the count of steps is on the device too.
    """

    def step(
        self, closure: Callable[[], Any] | None = None, found_inf: Tensor | None = None
    ) -> Any:
        if found_inf is not None and found_inf.dim() != 0:
            raise ValueError(f"found_inf must have no dimensions, but has {found_inf.shape}")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._step_one(weight, group, found_inf)
        return loss

    def _step_one(self, weight: Tensor, group: _Settings, found_inf: Tensor | None) -> None:
        assert weight.grad is not None
        if weight.grad.is_sparse or weight.is_complex():
            raise ValueError("the syncfree optimizers take only dense, real gradients")
        state = self.state[weight]
        # The state of PyTorch's SGD has no count, and load_state_dict leaves one on the CPU.
        count = state.get("step", float(state.get("momentum_buffer") is not None))
        state["step"] = torch.as_tensor(count, dtype=torch.float32, device=weight.device)
        gradient = -weight.grad if group["maximize"] else weight.grad
        step = state["step"] + 1
        for old, new in [*self._updates(weight, gradient, step, group), (state["step"], step)]:
            old.copy_(new if found_inf is None else torch.where(found_inf != 0, old, new))

    def _state_of(self, weight: Tensor, name: str) -> Tensor:
        if self.state[weight].get(name) is None:
            self.state[weight][name] = torch.zeros_like(weight)
        result: Tensor = self.state[weight][name]
        return result

    def _updates(
        self, weight: Tensor, gradient: Tensor, step: Tensor, group: _Settings
    ) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that the step writes, with its new value."""
        raise NotImplementedError


def _decayed(gradient: Tensor, weight: Tensor, decay: float) -> Tensor:
    return gradient.add(weight, alpha=decay) if decay else gradient


class SGD(_SyncFree, torch.optim.SGD):
    def _updates(
        self, weight: Tensor, gradient: Tensor, step: Tensor, group: _Settings
    ) -> list[tuple[Tensor, Tensor]]:
        gradient = _decayed(gradient, weight, group["weight_decay"])
        if not (momentum := group["momentum"]):
            return [(weight, weight - group["lr"] * gradient)]
        old = self._state_of(weight, "momentum_buffer")
        new = torch.where(step == 1, gradient, momentum * old + (1 - group["dampening"]) * gradient)
        direction = gradient + momentum * new if group["nesterov"] else new
        return [(weight, weight - group["lr"] * direction), (old, new)]


class _SyncFreeAdam(_SyncFree):
    def _updates(
        self, weight: Tensor, gradient: Tensor, step: Tensor, group: _Settings
    ) -> list[tuple[Tensor, Tensor]]:
        rate, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        start = weight
        if group["decoupled_weight_decay"]:
            start = weight * (1 - rate * decay)
        else:
            gradient = _decayed(gradient, weight, decay)
        old_mean, old_square = (self._state_of(weight, each) for each in ("exp_avg", "exp_avg_sq"))
        mean = old_mean.lerp(gradient, 1 - beta1)
        square = beta2 * old_square + (1 - beta2) * gradient * gradient
        updates = [(old_mean, mean), (old_square, square)]
        if group["amsgrad"]:
            largest = self._state_of(weight, "max_exp_avg_sq")
            square = torch.maximum(largest, square)
            updates.append((largest, square))
        # In float32, 1 - 0.999 ** step would have only four right digits.
        bias1, bias2 = (1 - beta ** step.double() for beta in (beta1, beta2))
        spread = square.sqrt() / bias2.sqrt().to(weight.dtype) + group["eps"]
        return [(weight, start - (rate / bias1).to(weight.dtype) * mean / spread), *updates]


class Adam(_SyncFreeAdam, torch.optim.Adam):
    pass


class AdamW(_SyncFreeAdam, torch.optim.AdamW):
    pass


class GradScaler(torch.amp.GradScaler):
    """PyTorch's, which leaves it to a syncfree optimizer to skip its own step."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        super().__init__(
            "kiln", init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )

    def _maybe_opt_step(
        self, optimizer: torch.optim.Optimizer, optimizer_state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(optimizer, _SyncFree):
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        found_inf = torch.stack(list(optimizer_state["found_inf_per_device"].values())).sum()
        kwargs["found_inf"] = found_inf
        return optimizer.step(*args, **kwargs)
