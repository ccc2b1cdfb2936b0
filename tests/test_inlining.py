"""Scatters, and the rolls, pads and gathers that are inlined into their consumers."""

import pytest
import torch
from torch.nn import functional

import torch_kiln
from tests.fuzz.machine import Bindings
from tests.fuzz.programs import check as check_program
from tests.support import (
    EXACT,
    assert_identical,
    assert_same,
    check,
    count,
    integers,
    on,
    peak_bytes,
    unfused,
    with_gradients,
)
from torch_kiln import metrics

MODES = ["constant", "reflect", "replicate", "circular"]


def laplacian_of(padded):
    across = padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]
    return across + padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] - 4 * padded[..., 1:-1, 1:-1]


READERS = {
    "four rolls": lambda x: x.roll(1, 1) + x.roll(-1, 1) + x.roll(1, 2) + x.roll(-1, 2) - 4 * x,
    "a diagonal roll": lambda x: x.roll((3, -20), (1, 2)) * x,
    "a flip": lambda x: x.flip(0, 2) - x,
    "a cat along rows": lambda x: torch.cat([x[..., 19:], x[..., :19]], -1) * x,
    "a cat across rows": lambda x: torch.cat([x, x[:, :2].int()], 1).transpose(1, 2) + 1,
    "a cropping pad": lambda x: functional.pad(x, (-2, 3), value=7) * 2,
    **{
        f"a stencil with {mode} padding": lambda x, mode=mode: laplacian_of(
            functional.pad(x, (1, 1, 1, 1), mode)
        )
        for mode in MODES
    },
}


@pytest.mark.parametrize("name", READERS)
def test_it_is_inlined_into_its_consumer_at_any_size(name):
    for sizes in [(2, 5, 50), (3, 23, 21), (4, 7, 131)]:
        metrics.clear_all()
        check(READERS[name], integers(*sizes), **EXACT)
        assert (count("KernelLaunch"), unfused()) == (1 + (name == "a cat across rows"), {})
        assert sizes[0] == 2 or count("KernelCompile") == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("amounts", [(2, 0), (1, 3, 0, 2), (-1, 2, 1, 1)])
def test_padding_and_its_gradient(mode, amounts):
    pad = with_gradients(lambda x: functional.pad(x, amounts, mode))
    assert check(pad, integers(2, 4, 19, grad=True), **EXACT)[0].is_contiguous()


def test_a_source_that_changes_is_not_read_again():
    def shift(x):
        rolled = x.roll(1, 1)
        x.add_(x.roll(1, 0))
        return rolled * x

    check(shift, integers(5, 40), **EXACT)


def test_a_window_that_moves_is_followed():
    x = integers(6, 40)
    for first in (0, 3, 1, 3):
        check(
            lambda x, first=first: x.flip(0, 1)[first : first + 3, first:][:, :30] + 1, x, **EXACT
        )


def spread(index, like):
    return index.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


SCATTERS = {
    "scatter_add_": lambda out, to, rows: out.scatter_add_(0, spread(to, rows), rows),
    "index_add": lambda out, to, rows: out.index_add(0, to, rows, alpha=2),
    "index_put_": lambda out, to, rows: out.index_put_((to,), rows, accumulate=True),
    "scatter": lambda out, to, rows: out.scatter(0, spread(to, rows), rows),
    **{
        f"{kind}, include_self={own}": lambda out, to, rows, kind=kind, own=own: (
            out.scatter_reduce_(0, spread(to, rows), rows, kind, include_self=own)
        )
        for kind, own in [("amax", False), ("amin", True), ("sum", False)]
    },
}


def passing(name):
    def messages(x, edges, weights):
        return SCATTERS[name](torch.ones_like(x), edges[1], x[edges[0]] * weights)

    return messages


@pytest.mark.parametrize("name", SCATTERS)
def test_messages_are_passed_without_a_tensor_of_edges_by_features(name, device):
    x, edges, weights = integers(50, 3, 40), torch.randint(50, (2, 4000)), integers(4000, 3, 1)
    inputs, results = on(device, (x, edges, weights)), []
    peak = peak_bytes(lambda: results.append(passing(name)(*inputs)))
    assert_identical(results[0], passing(name)(x, edges, weights))
    assert unfused() == {}
    assert peak < 4000 * x[0].nbytes / 10


def test_a_scatter_has_eagers_bits_at_any_number_of_threads(device):
    inputs = torch.randn(300, 100), torch.randint(300, (2, 20_000)), torch.randn(20_000, 1)
    expected = passing("scatter_add_")(*inputs)
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            assert_identical(passing("scatter_add_")(*on(device, inputs)), expected)
    finally:
        torch.set_num_threads(before)


def test_a_maximum_takes_nan():
    rows = torch.tensor([[1.0, torch.nan], [torch.nan, 2.0], [3.0, 4.0]])
    check(SCATTERS["amax, include_self=False"], torch.zeros(3, 2), torch.tensor([1, 1, 0]), rows)


@pytest.mark.parametrize("side", [0, 1])
def test_a_bad_edge_raises_and_writes_nothing(side, device):
    x, edges = integers(5, 20).to(device), torch.randint(5, (2, 30))
    edges[side, 0] = 5
    edges, state = edges.to(device), torch.ones(5, 20, device=device)
    torch_kiln.sync()
    earlier = x.roll(1, 1) * 2
    result = state.index_add_(0, edges[1], x.index_select(0, edges[0]) * 2) + 1
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        torch_kiln.sync()
    assert_identical((state, earlier), (torch.ones(5, 20), x.cpu().roll(1, 1) * 2))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        result.cpu()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    ("name", "options"), [("GCN", {}), ("GAT", {"heads": 2}), ("GraphSAGE", {})]
)
def test_a_graph_network_trains_fused(name, options, device):
    import torch_geometric

    model = getattr(torch_geometric.nn, name)(32, 32, 2, 4, **options)

    def gradients(x, edges):
        model.to(x.device).zero_grad()
        model(x, edges).square().mean().backward()
        return [each.grad.to("cpu", copy=True) for each in model.parameters()]

    inputs = torch.randn(60, 32), torch.randint(60, (2, 500))
    expected = gradients(*inputs)
    assert_same(gradients(*on(device, inputs)), expected)
    assert not [name for name in unfused() if "scatter" in name or "index" in name]


@pytest.mark.parametrize(
    ("name", "counter"),
    [
        ("rearrange", "InlinedLaunch"),
        ("scatter", "ScatterLaunch"),
        ("pick_by_mask", "KnownMask"),
        ("score_edges", "InterchangedLaunch"),
        ("center_columns", "FoldedLaunch"),
    ],
)
def test_the_fuzzer_reaches_them(name, counter, device):
    program = [("create", 3), *((name, choices) for choices in range(6))]
    check_program(program, Bindings((3, 20, 5), 0), device)
    assert count(counter) > 0
