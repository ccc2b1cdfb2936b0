"""Streaming kernels, as a share of the bandwidth of a copy."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import torch_kiln

WIDTH = 1024
CALLS = 10
# Each with the number of times that it moves its input's bytes.
KERNELS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "relu(2x + 1)": (lambda x: (2 * x + 1).relu(), 2),
    "GELU": (functional.gelu, 2),
    "softmax": (lambda x: x.softmax(1), 2),
    "layer norm": (lambda x: functional.layer_norm(x, (WIDTH,)), 2),
    "sums of columns": (lambda x: x.sum(0), 1),
    "sum of everything": (torch.sum, 1),
    "transpose": (lambda x: x.t().contiguous(), 2),
}


def seconds(call: Callable[[], object]) -> float:
    def batch() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return min(batch(), batch())


def run_cut(kernel: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    result = kernel(x)
    torch_kiln.sync()
    return result


def shares(rows: int) -> dict[str, tuple[float, float]]:
    """Kiln's and eager's."""
    data = torch.randn(rows, WIDTH)
    native, own = data.cuda(), data.to(torch_kiln.device(target="cuda"))
    one_pass = seconds(partial(torch.empty_like(native).copy_, native)) / 2
    return {
        name: (
            passes * one_pass / seconds(partial(run_cut, kernel, own)),
            passes * one_pass / seconds(partial(kernel, native)),
        )
        for name, (kernel, passes) in KERNELS.items()
    }
