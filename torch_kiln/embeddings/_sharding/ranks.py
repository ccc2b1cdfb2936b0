"""The collectives that sharded tables use. An error on one rank is raised on all."""

import builtins
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

_Value = TypeVar("_Value")


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("sharded tables need torch.distributed.init_process_group() first")
        # With a group of their own, their collectives need no order against a gradient's
        # all-reduce, or a checkpoint that another thread saves.
        self.group = cast(
            dist.ProcessGroup, dist.new_group(backend="gloo") if group is None else group
        )
        self.rank = dist.get_rank(self.group)
        if self.rank < 0:
            raise ValueError("this rank is not a member of process_group")
        self.size = dist.get_world_size(self.group)

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor.view(torch.uint8), group=self.group, group_src=source)

    def exchange(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[r]` numbers to rank r, and take `received[r]` from it."""
        result = flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat.contiguous(), list(received), list(sent), self.group)
        return result

    def fail(self, error: Exception | None) -> NoReturn:
        """Every rank calls this, at least one with an error. All raise its built-in type."""
        kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
        reports = self.gather(None if error is None else (kind.__name__, str(error)))
        if error is not None:
            raise error
        rank, (name, message) = next((rank, each) for rank, each in enumerate(reports) if each)
        raise getattr(builtins, name)(f"on rank {rank}: {message}")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No rank leaves the block before all have finished it."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        failures = torch.tensor([int(error is not None)], device="cpu")
        dist.all_reduce(failures, group=self.group)
        if failures.item():
            self.fail(error)


class Exchange(torch.autograd.Function):
    """`Ranks.exchange`, whose gradient returns the same way, times `scale`."""

    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        flat: Tensor,
        anchor: Tensor,
        ranks: Ranks,
        sent: list[int],
        received: list[int],
        scale: float,
    ) -> Tensor:
        ctx.route = ranks, sent, received, scale
        return ranks.exchange(flat, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        ranks, sent, received, scale = ctx.route
        returned = ranks.exchange(gradient.detach(), received, sent).mul_(scale)
        # With a gradient, the anchor has the optimizer state that set_state_dict() expects.
        return returned, gradient.new_zeros(0), None, None, None, None
