"""Boolean masks that do not depend on the pending work, and so index without a cut."""

import pytest
import torch

import torch_kiln
from tests.support import assert_identical, count, counts, integers, on, peak_bytes

KNOWN = {
    "an input": lambda x, flags, edges: x[flags],
    "its opposite": lambda x, flags, edges: x[~flags],
    "a comparison": lambda x, flags, edges: x[:, edges[0] != edges[1]],
    "several": lambda x, flags, edges: x[:, (edges[0] > 2) & ~(edges[1] == edges[0])],
    "two dimensions": lambda x, flags, edges: x[flags[:, None] & (edges[0] < 5)],
    "a view of a comparison": lambda x, flags, edges: x[:, (edges > 3)[1]],
    "beside an index": lambda x, flags, edges: x[flags, edges[0, :1]],
    "none true": lambda x, flags, edges: x[:, edges[0] < 0],
}


def graph():
    return integers(7, 30), torch.arange(7) % 3 == 0, torch.randint(7, (2, 30))


@pytest.mark.parametrize("name", KNOWN)
def test_it_needs_no_cut(name, device):
    def pick(x, flags, edges):
        x.requires_grad_()
        picked = KNOWN[name](x * 2, flags, edges)
        return picked, torch.autograd.grad(picked.sum(), x)

    inputs = graph()
    actual = pick(*on(device, inputs))
    assert count("KnownMask") >= 1
    assert count("ExecuteComputation") == 0
    expected = pick(*inputs)
    assert_identical(actual, expected)
    assert actual[0].stride() == expected[0].stride()


def test_rows_are_written_through_it(device):
    def write(x, flags, edges):
        x[flags] = edges[:1].float() + x[:3]
        return x

    inputs = graph()
    actual = write(*on(device, inputs))
    assert (count("KnownMask"), count("ExecuteComputation")) == (1, 0)
    assert_identical(actual, write(*inputs))


def changed_afterwards(x, flags, edges):
    mask = edges[0] > 2
    edges.zero_()
    return x[:, mask]


def changed_itself(x, flags, edges):
    mask = ~flags
    mask[0] = True
    return x[mask]


@pytest.mark.parametrize(
    "pick", [changed_afterwards, changed_itself, lambda x, flags, edges: x[x.sum(1) > 0]]
)
def test_a_mask_of_pending_work_cuts(pick, device):
    inputs = graph()
    actual = pick(*on(device, inputs))
    assert (count("KnownMask"), count("aten::index")) == (0, 1)
    assert_identical(actual, pick(*inputs))


def test_a_mask_of_another_size_raises_at_once(device):
    x, flags, _ = on(device, graph())
    with pytest.raises(IndexError, match="shape of the mask"):
        x[:, flags]


@pytest.mark.filterwarnings("ignore:kiln.*was not replayed")
def test_a_pure_function_follows_its_mask(device):
    pick = torch_kiln.compile(lambda x, flags: x[flags].sum(0), is_fn_pure=True)
    x = integers(7, 30)
    for first in [0, 0, 0, 0, 1, 2]:
        flags = torch.arange(7) % 3 == first
        assert_identical(pick(*on(device, (x, flags))), x[flags].sum(0))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_graph_attention_trains_without_a_tensor_of_edges_by_features(device):
    from torch_geometric.nn import GAT

    nodes, edge_count, width = 100, 5000, 256
    model = GAT(8, width, 3, 4).to(device)
    x, edges, is_known = on(
        device,
        (torch.randn(nodes, 8), torch.randint(nodes, (2, edge_count)), torch.rand(nodes) < 0.5),
    )
    peak = peak_bytes(lambda: model(x, edges)[is_known].square().mean().backward())
    assert counts("aten::") == {}
    assert peak < edge_count * width * 4
