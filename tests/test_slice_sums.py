"""The gradients of a loop's slices are added as slices, and have the bits of eager's full sums."""

import pytest
import torch

import torch_kiln
from tests.replay.twins import Pair
from tests.support import assert_identical, count, fusion, on, peak_bytes

LENGTH = 6

SLICES = {
    "rows": lambda x, t: x[t],
    "columns": lambda x, t: x[:, t],
    "innermost": lambda x, t: x[..., t],
    "elements": lambda x, t: x[t, 1, 2],
    "windows": lambda x, t: x[:, t : t + 3],
    "prefixes": lambda x, t: x[:, :t],
    "repeated": lambda x, t: x[:, t // 3],
    "always the same": lambda x, t: x[:, 2],
    "every other": lambda x, t: x[:, t % 2 :: 2],
    "nested": lambda x, t: x[:, :4, t],
    "transposed": lambda x, t: x.transpose(0, t % 3)[t],
    "reshaped": lambda x, t: x.view(-1, 4)[t * 9 : t * 9 + 9] if t % 2 else x.mT[t],
    "diagonals": lambda x, t: x.diagonal(t - 2),
    "some whole": lambda x, t: x[:, t] if t % 3 else x,
}


def awkward(*sizes):
    """Mostly negative zeros, which adding a zero would change."""
    values = torch.tensor([-0.0] * 12 + [0.0, 1.0, -1.0, 0.1, torch.inf, torch.nan])
    return values[torch.randint(len(values), sizes)]


def check_bits(function, *inputs):
    def with_signs(results):
        return [(each, each.signbit() & ~each.isnan()) for each in results]

    actual = on("cpu", function(*on(torch_kiln.device(), inputs)))
    expected = function(*on("cpu", inputs))
    assert [each.stride() for each in actual] == [each.stride() for each in expected]
    assert_identical(with_signs(actual), with_signs(expected))


def gradient(take, x, weights, length=LENGTH, **options):
    parts = [take(x, t) for t in range(length)]
    seeds = [take(weights, t).clone() for t in range(length)]
    return torch.autograd.grad(parts, x, seeds, **options)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("take", SLICES.values(), ids=SLICES)
def test_gradients_have_eagers_bits(take, create_graph):
    x, weights = torch.zeros([LENGTH] * 3, requires_grad=True), awkward(*[LENGTH] * 3)
    for length in (2, LENGTH):
        check_bits(
            lambda *inputs, length=length: gradient(
                take, *inputs, length, create_graph=create_graph
            ),
            x,
            weights,
        )


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype, fuses):
    x, weights = torch.zeros(3, LENGTH, dtype=dtype, requires_grad=True), awkward(3, LENGTH)
    with fusion(fuses):
        check_bits(lambda *inputs: gradient(SLICES["columns"], *inputs), x, weights.to(dtype))


def test_hooks_may_keep_and_change_what_is_added():
    def run(x, weights):
        kept, y = [], x * 2
        y.retain_grad()
        parts = [y[:, t] for t in range(LENGTH)]
        parts[1].grad_fn.register_hook(lambda results, _: kept.append(results[0]))
        parts[2].grad_fn.register_hook(lambda results, _: (results[0].add_(1),))
        parts[3].grad_fn.register_hook(lambda _, seeds: kept.append(seeds[0].mul_(3)))
        parts[4].grad_fn.register_hook(lambda *_: torch_kiln.sync())
        torch.autograd.backward(parts, [weights[:, t].clone() for t in range(LENGTH)])
        return *kept, y.grad, x.grad

    check_bits(run, torch.zeros(3, LENGTH, requires_grad=True), awkward(3, LENGTH))


def padded(row, index):
    zeros = row.new_zeros(4, len(row))
    zeros[index] = row
    return zeros


SUMS = {
    "scaled": lambda total, x: total.add_(padded(x, 2), alpha=torch.inf),
    "negated": lambda total, x: total.add_(padded(x, 2), alpha=-1),
    "of itself": lambda total, x: total.add_(total),
    "of its own row": lambda total, x: total.add_(padded(total[0], 0)),
    "wider": lambda total, x: total + padded(x.double(), 2),
    "broadcast": lambda total, x: total.expand(2, 4, 4) + padded(x, 2),
    "to a row": lambda total, x: total[0] + padded(x, 2),
    "transposed": lambda total, x: total.T.add_(padded(x, 2)),
    "of a transpose": lambda total, x: total + padded(x, 2).T,
    "after a write": lambda total, x: total.neg_().add_(padded(x, 2)),
    "to a part": lambda total, x: total[1:].add_(padded(x, 2)[1:]),
}


@pytest.mark.parametrize("add", SUMS.values(), ids=SUMS)
def test_other_sums(add):
    def run(rows):
        total = padded(rows[0], 0).add_(padded(rows[1], 1))
        return add(total, rows[2]), total

    check_bits(run, awkward(3, 4))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["columns", "windows", "nested"])
def test_a_step_is_one_launch_and_no_full_tensor(name, create_graph, device):
    x = torch.zeros(8, 64, 64).to(device).requires_grad_()

    def launches(length):
        before = count("KernelLaunch")
        result = gradient(SLICES[name], x, x.detach(), length, create_graph=create_graph)
        torch_kiln.sync()
        del result
        return count("KernelLaunch") - before

    assert launches(40) - launches(20) == 20
    assert peak_bytes(lambda: launches(40)) <= 5 * x.nbytes


def test_a_replay_does_not_look_behind_its_arguments(device):
    def add(total, addend):
        return total + addend

    pair = Pair(add)
    for iteration in range(8):
        rows = torch.randn(2, 4)
        parts = [padded(row, (iteration + at) % 4) for at, row in enumerate(rows)]
        pending = [padded(row, (iteration + at) % 4) for at, row in enumerate(rows.to(device))]
        assert_identical(pair.replayed(*pending), add(*parts))
    assert count("ReplayedCall") > 0


def test_a_replayed_loop():
    def step(x):
        return gradient(SLICES["columns"], x.detach().requires_grad_(), x)

    Pair(step, inputs=lambda: (torch.randn(3, LENGTH),)).warm_up()


def loop(x):
    state = x[:, 0]
    for t in range(1, x.size(1)):
        state = state * 0.5 + x[:, t] * state.tanh()
    return state


@pytest.mark.parametrize("place", ["cpu", "kiln"])
def test_captured_loops(place):
    def scanned(xs):
        return torch_kiln.scan(lambda c, x: (c, loop(x)), xs[0, 0, 0], xs, is_fn_pure=True)[1]

    def compiled(xs):
        return torch.stack([torch.compile(loop, backend="kiln")(x) for x in xs])

    xs = torch.randn(2, 3, LENGTH, requires_grad=True)
    (expected,) = torch.autograd.grad(sum(loop(x).sum() for x in xs), xs)
    for function in (scanned, compiled):
        moved = on(place, xs)
        torch.testing.assert_close(
            torch.autograd.grad(function(moved).sum(), moved)[0].cpu(), expected
        )
