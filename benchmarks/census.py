"""Counts the arithmetic and the memory traffic that one step needs under any runner."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.steps import Step

aten = torch.ops.aten


@dataclass(frozen=True)
class Census:
    # Of matmuls, convolutions and attention.
    flops: int
    # Each tensor that existed before the step, once, and once more if the step writes it.
    least_bytes: int
    # The most that the step's own tensors held at once.
    peak_bytes: int


def storages(tree: object) -> dict[StorageWeakRef, int]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    found = (tensor.untyped_storage() for tensor in tensors)
    return {StorageWeakRef(storage): storage.nbytes() for storage in found}


class Storages(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.read: dict[StorageWeakRef, int] = {}
        self.written: dict[StorageWeakRef, int] = {}
        self.made: dict[StorageWeakRef, int] = {}
        self.peak = 0

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        self.made = {key: size for key, size in self.made.items() if not key.expired()}
        old = {key: size for key, size in storages((args, kwargs)).items() if key not in self.made}
        self.read |= old
        result = func(*args, **(kwargs or {}))
        for key, size in storages(result).items():
            if key not in old:
                self.made[key] = size
            elif func._schema.is_mutable:
                self.written[key] = size
        self.peak = max(self.peak, sum(self.made.values()))
        return result


def attention_flops(*shapes: torch.Size, **_: object) -> int:
    return sdpa_flop_count(*shapes[:3])


def attention_gradient_flops(*shapes: torch.Size, **_: object) -> int:
    return sdpa_backward_flop_count(*shapes[:4])


def take_census(step: Step) -> Census:
    """`step` must run in eager."""
    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention_flops,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_gradient_flops,
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, Storages() as seen:
        step()
    least_bytes = sum(seen.read.values()) + sum(seen.written.values())
    return Census(counter.get_total_flops(), least_bytes, seen.peak)
