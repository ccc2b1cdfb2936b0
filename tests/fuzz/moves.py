"""Scatters, and rolls, pads and gathers that their readers compute for themselves."""

import torch
from torch.nn import functional


def _pad(m, x, mode):
    axes = m.choose(1, 2, 3)
    most = {"constant": 3, "replicate": 3, "circular": 2, "reflect": 2}[mode]
    least = m.choose(0, 0, 0, -1)
    amounts = [least + m.below(most) for _ in range(2 * axes)]
    if mode == "constant":
        return functional.pad(x, amounts, value=m.scalar())
    return functional.pad(x.reshape(*[1] * (axes + 1 - x.dim()), *x.shape), amounts, mode)


def _moved(m, x):
    dim = m.dim(x)
    dims = m.dims(x)
    return m.choose(
        lambda: x.roll(m.below(9) - 4, dim),
        lambda: x.roll([m.below(9) - 4 for _ in dims or [0]], dims),
        lambda: x.flip(dims),
        lambda: torch.cat([x, m.beside(x).expand_as(x).narrow(dim, 0, m.choose(1, 2))], dim),
        lambda: _pad(m, x, "constant"),
        lambda: _pad(m, x, m.choose("reflect", "replicate", "circular")),
    )()


def _part(m, x):
    if x.dim() == 0:
        return x
    dim = m.dim(x)
    length = max(x.shape[dim] - 2, 0)
    return m.choose(
        lambda: x,
        lambda: x,
        lambda: x.narrow(dim, m.below(x.shape[dim] - length + 1), length),
        lambda: x.movedim(dim, 0)[m.below(2) :: 2],
        lambda: x.select(dim, m.below(x.shape[dim])),
        lambda: x.flatten(),
        lambda: x.unflatten(dim, (-1, 2)) if x.shape[dim] % 2 == 0 else x.unsqueeze(dim),
    )()


def rearrange(m):
    x = m.any()
    moved = _moved(m, x)
    if m.choose(True, False, False, False):
        m.keep(moved)
    if m.choose(True, False, False, False):
        m.choose(x, moved).fill_(1)
    for _ in range(m.choose(1, 1, 2)):
        part = _part(m, moved)
        m.keep(m.choose(torch.maximum, torch.mul)(part, m.beside(part)))


def scatter(m):
    """Whole numbers, whose sum is exact in any order."""
    x = m.small(m.any())
    dim = m.dim(x)
    size = x.shape[dim]
    if size == 0:
        return
    count = m.choose(*m.sizes)
    sources, targets = m.indices([count], size), m.indices([count], size)
    values = x.index_select(dim, sources)
    values = m.choose(
        lambda: values, lambda: values * m.small(m.beside(values, x.dtype)).to(x.dtype)
    )()
    along = [-1 if each == dim % x.dim() else 1 for each in range(x.dim())]
    index = m.choose(
        lambda: targets.view(along).expand_as(values), lambda: m.indices(values.shape, size)
    )()
    if count > 0 and m.choose(False, False, False, True):
        index, values = (each.narrow(dim, 0, 1).expand_as(values) for each in (index, values))
    out = m.choose(torch.zeros_like, torch.clone)(x)
    name, *arguments = m.choose(
        ("scatter_add", dim, index, values),
        ("scatter", dim, index, values),
        ("scatter", dim, index, 1),
        ("index_add", dim, targets, values),
        # Eager leaves open which of two slices for one place wins, so those are equal.
        ("index_copy", dim, targets, x.index_select(dim, targets) * 2),
        ("scatter_reduce", dim, index, values, m.choose("sum", "amax", "amin")),
        ("scatter_reduce", dim, index, values.sign(), "prod"),
        ("index_put", (targets - m.choose(0, size),), values.movedim(dim, 0), True),
    )
    options = {"include_self": m.choose(True, False)} if name == "scatter_reduce" else {}
    out = out.movedim(dim, 0) if name == "index_put" else out
    m.keep(getattr(out, name + m.choose("", "_"))(*arguments, **options))


def pick_by_mask(m):
    """Masks of inputs, of pending results, and of tensors that change before the mask is used."""
    x = m.any()
    if x.dim() == 0:
        return
    first = m.below(x.dim())
    sizes = x.shape[first : first + 1 + m.below(2)]
    source = m.choose(lambda: m.new(sizes), lambda: m.new(sizes) + 1)()
    mask = m.choose(
        lambda: m.new(sizes, torch.bool),
        lambda: source > 0,
        lambda: ~((source != m.new(sizes)) & (source < 1)),
        lambda: (source > 0).flip(0),
    )()
    if m.choose(True, False, False):
        m.choose(source, mask).fill_(1)
    index = (slice(None),) * first + (mask,)
    m.read.append(x[index] * 2)
    if m.choose(True, False):
        written = x.clone()
        written[index] = m.read[-1]
        m.keep(written)


def score_edges(m):
    """A few short rows for each edge, as in a graph network's attention."""
    nodes, heads, edges = m.size(9), m.size(4, 2), m.size(150, 8)
    x, y = m.numbers((2, nodes, heads, m.size(20, 2)), -3, 3)
    sources, targets = m.indices([edges], nodes), m.indices([edges], nodes)
    scores = (x[sources] * y.index_select(0, targets)).sum(-1)
    m.keep(m.choose(lambda: scores, lambda: scores / (x[..., 0].abs() + 1)[sources])())


MOVES = (rearrange, scatter, pick_by_mask, score_edges)
