"""Programs whose results and gradients on the CUDA target must be CUDA eager's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import torch_kiln

Shape = tuple[int, ...]
TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}


@dataclass(frozen=True)
class Program:
    function: Callable[..., Tensor]
    shapes: tuple[Shape, ...]
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)


def positions(like: Tensor, count: int, limit: int) -> Tensor:
    """With repeats."""
    return torch.arange(count, device=like.device) * 7 % limit


def attention(query: Tensor, key: Tensor, value: Tensor, **options: bool) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, **options)


def masked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mask = positions(key, key.size(2), 3).expand(query.size(2), -1) > 0
    return functional.scaled_dot_product_attention(query, key, value, mask)


def batch_norm(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(images, None, None, weight, bias, training=True)


def convolutions(images: Tensor, first: Tensor, second: Tensor) -> Tensor:
    hidden = functional.avg_pool2d(functional.conv2d(images, first, padding=1).tanh(), 2)
    return functional.conv2d(hidden, second)


def scatter_rows(rows: Tensor) -> Tensor:
    return rows.new_zeros(11, rows.size(1)).index_add(0, positions(rows, len(rows), 11), rows)


def scatter_maxima(values: Tensor) -> Tensor:
    index = positions(values, len(values), 13)
    return values.new_zeros(13).scatter_reduce(0, index, values, "amax")


ALL = tuple(TOLERANCES)
FULL = (torch.float32, torch.float64)
PROGRAMS = {
    "pointwise": Program(lambda x, y: functional.gelu(x * y + 1), ((64, 256), (256,)), ALL),
    "odd sizes": Program(lambda x, y: (x[1:, 1:] + y).sigmoid(), ((38, 52), (37, 1)), ALL),
    "elementary functions": Program(
        lambda x: x.exp().log1p().sin() + x.erf() * x.abs().pow(1.7) + x.cos(), ((1001,),), FULL
    ),
    "huge angles": Program(lambda x: (x * 2.0**40).sin() + (x * 2.0**60) % 0.5, ((999,),), FULL),
    "transpose": Program(lambda x: x.t().contiguous() * 2, ((96, 160),)),
    "eight dimensions": Program(
        lambda x: x.permute(7, 5, 3, 1, 6, 4, 2, 0).contiguous() + 1, ((2, 3) * 4,)
    ),
    "rearranging": Program(lambda x: torch.cat([x.roll(3, 1), x.flip(0)], 1) * 2, ((33, 20),)),
    "sum of everything": Program(lambda x: x.square().sum(), ((70_001,),), ALL[:2]),
    "sums of columns": Program(lambda x: x.square().sum(0), ((3000, 12),)),
    "sums of wide columns": Program(lambda x: x.square().sum(0), ((50, 700),)),
    "maxima of short rows": Program(lambda x: x.amax(1), ((3001, 3),), FULL),
    "variance of long columns": Program(lambda x: x.var(0), ((2500, 5),), FULL),
    "softmax": Program(lambda x: x.softmax(1), ((40, 1024),)),
    "softmax of long rows": Program(lambda x: x.log_softmax(1), ((2, 20_011),)),
    "layer norm": Program(
        lambda x, w, b: functional.layer_norm(x, (96,), w, b), ((300, 96), (96,), (96,))
    ),
    "batch norm": Program(batch_norm, ((8, 2, 48, 48), (2,), (2,))),
    "cross-entropy": Program(
        lambda x: functional.cross_entropy(x, positions(x, 50, 301)), ((50, 301),)
    ),
    "embedding": Program(lambda x: functional.embedding(positions(x, 90, 40), x, 7), ((40, 24),)),
    "scatter": Program(scatter_rows, ((500, 9),), FULL),
    "scatter of maxima": Program(scatter_maxima, ((700,),), FULL),
    "cumulative sum": Program(lambda x: x.exp().cumsum(1), ((9, 200),), FULL),
    "linear": Program(
        lambda x, w, b: functional.linear(x, w, b).tanh(), ((33, 64), (48, 64), (48,)), FULL
    ),
    "convolutions": Program(convolutions, ((2, 8, 12, 12), (16, 8, 3, 3), (8, 16, 1, 1)), FULL[1:]),
    "attention": Program(attention, ((2, 4, 37, 32), *[(2, 4, 50, 32)] * 2), ALL),
    "causal attention": Program(partial(attention, is_causal=True), ((2, 4, 37, 32),) * 3),
    "causal attention to more keys": Program(
        partial(attention, is_causal=True), ((2, 4, 5, 32), *[(2, 4, 21, 32)] * 2)
    ),
    "grouped attention": Program(
        partial(attention, enable_gqa=True), ((2, 6, 9, 16), *[(2, 2, 30, 16)] * 2)
    ),
    "masked attention of odd width": Program(
        masked_attention, ((2, 3, 11, 20), *[(2, 3, 13, 20)] * 2)
    ),
}
CASES = [(name, dtype) for name, program in PROGRAMS.items() for dtype in program.dtypes]


def outcome(
    name: str, dtype: torch.dtype, device: torch.device | str, widens: bool = False
) -> list[Tensor]:
    """With `widens`, the same numbers go through the program in float64."""
    program, generator = PROGRAMS[name], torch.Generator().manual_seed(0)

    def draw(shape: Shape) -> Tensor:
        drawn = torch.randn(shape, generator=generator).to(dtype)
        return (drawn.double() if widens else drawn).to(device)

    inputs = [draw(shape).requires_grad_() for shape in program.shapes]
    result = program.function(*inputs)
    gradients = torch.autograd.grad(result, inputs, draw(result.shape))
    return [each.detach().to("cpu", dtype if widens else None) for each in (result, *gradients)]


def reference(name: str, dtype: torch.dtype, device: str) -> list[Tensor]:
    """In 16 bits, eager's own sums may be the less accurate ones."""
    return outcome(name, dtype, device, widens=dtype.itemsize == 2)


def check(name: str, dtype: torch.dtype, expected: list[Tensor]) -> None:
    """Raises AssertionError. The tolerance is a share of each result's largest magnitude."""
    actual = outcome(name, dtype, torch_kiln.device(target="cuda"))
    for mine, eagers in zip(actual, expected, strict=True):
        allowed = TOLERANCES[dtype] * eagers.abs().max().item()
        torch.testing.assert_close(mine, eagers, rtol=0, atol=allowed)


def check_bad_index() -> None:
    device = torch_kiln.device(target="cuda")
    weights = torch.ones(4).to(device)
    picked = weights[torch.tensor([1, 9]).to(device)]
    weights.mul_(2)
    torch_kiln.sync()
    try:
        picked.cpu()
    except IndexError:
        torch.testing.assert_close((weights + 1).cpu(), torch.full((4,), 2.0))
    else:
        raise AssertionError("a bad index raised no error")


def failures() -> list[str]:
    """Needs a new process: PyTorch cannot differentiate CUDA tensors once the device exists."""
    checks = {
        f"{name} in {dtype}": partial(check, name, dtype, reference(name, dtype, "cuda"))
        for name, dtype in CASES
    }
    found = []
    for title, run in (checks | {"a bad index": check_bad_index}).items():
        try:
            run()
        except (AssertionError, RuntimeError) as error:
            found.append(f"{title}: {error}")
    return found
