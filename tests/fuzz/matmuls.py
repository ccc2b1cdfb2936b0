"""Instructions for matmuls in 64, 16, 8 and 4 bits, and for weights that are read again and again.

The operands are such that every sum is exact as it is added, so a result is rounded once at most.
"""

import torch
from torch.nn import functional as F

import torch_kiln
from tests.fuzz.machine import NARROW, REALS

CASTS = (
    *((stored, dtype) for stored in (torch.int8, torch.uint8) for dtype in REALS),
    *((stored, torch.float32) for stored in NARROW),
    *[(torch.float32, torch.bfloat16)] * 2,
)
BYTES = {torch.int8: (-128, 127), torch.uint8: (0, 255)}


def _rows(m):
    """Up to four rows have kernels of their own."""
    return m.size(m.choose(4, 40))


def _matrix(m, rows, columns, limits, dtype):
    def new(*shape):
        return m.numbers(shape, *limits, dtype)

    return m.choose(
        lambda: new(rows, columns),
        lambda: new(columns, rows).T,
        lambda: new(rows, columns + 3).narrow(1, m.below(4), columns),
        lambda: new(columns, rows + 3).narrow(1, m.below(4), rows).T,
        lambda: new(rows, 2 * columns)[:, ::2],
    )()


def _keep(m, result):
    """Pointwise work may share the matmul's launch."""
    m.keep(m.choose(lambda y: y, torch.relu, lambda y: y * 3, torch.Tensor.float)(result))


def multiply_narrow(m):
    dtype, rows, depth, columns = m.choose(*NARROW), _rows(m), m.size(310), m.size(140)
    left = _matrix(m, rows, depth, (-7, 7), dtype)
    right = _matrix(m, depth, columns, (-7, 7), dtype)
    matmul = m.choose(
        lambda: left @ right,
        # Eager may round before it adds, so these sums stay small.
        lambda: torch.addmm(m.numbers([columns], -3, 3, dtype), left.sign(), right.sign(), beta=2),
        lambda: torch.bmm(left.expand(2, -1, -1), m.numbers([2, depth, columns], -7, 7, dtype)),
        lambda: torch.bmm(m.numbers([3, depth, rows], -7, 7, dtype).mT, right.expand(3, -1, -1)),
    )
    _keep(m, matmul())


def multiply_doubles(m):
    rows, depth, columns = _rows(m), m.size(310), m.size(m.choose(4, 140))
    limits = -(2**20), 2**20
    left = _matrix(m, rows, depth, limits, torch.float64)
    right = _matrix(m, depth, columns, limits, torch.float64)
    matmul = m.choose(
        lambda: left @ right,
        lambda: (right.T @ left.T).T.contiguous(),
        lambda: torch.addmm(m.numbers([columns], *limits, torch.float64), left, right, beta=2),
        lambda: torch.bmm(left.expand(2, -1, -1), torch.stack([right, -right])),
    )
    _keep(m, matmul())


def multiply_cast(m):
    """A matmul applies its operand's cast itself, unless what comes between them forbids that."""
    (stored, dtype), rows, depth, columns = m.choose(*CASTS), _rows(m), m.size(310), m.size(70)
    # Odd numbers from 257 on are ties in bfloat16.
    weight = _matrix(m, depth, columns, BYTES.get(stored, (-300, 300)), stored)
    x = m.numbers([rows, depth], -1, 1, dtype)
    real = weight.to(dtype)
    m.choose(
        *[lambda: None] * 5,
        lambda: weight.fill_(1),
        lambda: weight[m.below(depth)].zero_(),
        lambda: real[m.below(depth)].zero_(),
        lambda: m.keep(real),
        lambda: m.keep(real.amax(0)),
        lambda: m.keep(x @ real),
        torch_kiln.sync,
    )()
    matmul = m.choose(
        lambda: x @ real,
        lambda: x @ real,
        lambda: real.T @ x.T,
        lambda: x[:, 1:] @ real[1:],
        lambda: torch.bmm(x[None], real[None]),
    )
    _keep(m, matmul())
    if m.choose(True, False, False):
        m.keep(weight.zero_())


def _aligned(m, dtype, *shape):
    """Eager's grouped matmuls want lines that start at multiples of 16 bytes."""

    def new(*shape):
        return m.numbers([*shape[:-1], shape[-1] // 8 * 8 + 8], -7, 7, dtype)[..., : shape[-1]]

    return m.choose(lambda: new(*shape), lambda: new(*shape[:-2], shape[-1], shape[-2]).mT)()


def multiply_groups(m):
    """The last group ends at the end or past it, since eager leaves the rest unwritten."""
    dtype, groups = m.choose(*REALS), m.size(6)
    rows, depth, columns = m.size(m.choose(12, 200)), m.size(310), m.size(140)
    left_groups, right_groups, cut = m.choose(
        *[([], [groups], rows)] * 2,
        ([groups], [], columns),
        ([], [], depth),
        ([groups], [groups], 0),
    )
    left = _aligned(m, dtype, *left_groups, rows, depth)
    right = _aligned(m, dtype, *right_groups, depth, columns)
    ends = m.indices([groups], cut + 1)
    ends = m.choose(
        lambda: ends.sort().values, lambda: ends.sort().values, lambda: 3 * ends - cut
    )()
    ends = ends.int()
    ends[-1:].fill_(cut + m.below(2))
    _keep(m, torch._grouped_mm(left, right, ends if cut else None))


def _scales(m, dtype, *shape):
    return m.upload((2.0 ** torch.randint(-2, 1, shape, generator=m.generator)).to(dtype))


def _bytes(m, *shape, dtype=torch.int8):
    return m.numbers(shape, *BYTES[dtype], dtype)


def _left_dtypes():
    """Older releases of PyTorch refuse unsigned bytes."""
    try:
        torch._int_mm(torch.ones(2, 2, dtype=torch.uint8), torch.ones(2, 2, dtype=torch.int8))
    except RuntimeError:
        return [torch.int8]
    return [*BYTES]


LEFT_DTYPES = _left_dtypes()


def _integers(m, rows, _):
    depth, columns, dtype = m.size(310), m.size(140), m.choose(*LEFT_DTYPES)
    # Without VNNI, eager adds pairs of products in 16 bits, which larger weights overflow.
    right = _matrix(m, depth, columns, (-64, 63), torch.int8)
    factors = _matrix(m, rows, depth, BYTES[dtype], dtype), right
    # Eager gives garbage for a single row whose strides are both 1.
    return torch._int_mm(*(x.flatten()[None] if len(x) == 1 else x for x in factors))


def _int8_weights(m, rows, dtype):
    # Eager reads past a row whose length is not a multiple of 16.
    depth, columns = 16 * m.size(20), m.size(70)
    x = m.numbers([rows, depth], -2, 2, dtype)
    # Its loads are aligned too, and a clone is.
    x, weights = x.clone(), _bytes(m, columns, depth).clone()
    return torch._weight_int8pack_mm(x, weights, _scales(m, dtype, columns))


def _grouped_int8_weights(m, rows, dtype):
    groups, group, columns = m.size(5), m.choose(32, 64, m.size(70)), m.size(70)
    return torch.ops._kiln._grouped_int8_mm(
        _matrix(m, rows, groups * group, (-2, 2), dtype),
        _bytes(m, columns, groups * group),
        m.choose(
            lambda: _scales(m, dtype, columns, groups),
            lambda: _scales(m, torch.float32, groups, columns).T,
        )(),
        _bytes(m, columns, groups),
    )


def _int4_weights(m, rows, dtype):
    groups, group, columns = m.size(3), m.choose(32, 32, 64, 128, 256), 16 * m.size(9)
    scales, zeros = _scales(m, dtype, groups, columns), m.numbers([groups, columns], -3, 3, dtype)
    return torch.ops.aten._weight_int4pack_mm_for_cpu(
        m.numbers([rows, groups * group], -2, 2, dtype),
        # Any bytes are some matrix's packed form.
        _bytes(m, columns, groups * group // 2, dtype=torch.uint8),
        group,
        torch.stack([scales, zeros], 2),
    )


def multiply_quantized(m):
    matmul = m.choose(_integers, _int8_weights, _grouped_int8_weights, _int4_weights)
    _keep(m, matmul(m, _rows(m), m.choose(*REALS)))


def _layer(m):
    """The sizes of an input and of a weight large enough to be packed, and their product."""
    rows, depth, columns = m.size(24, m.choose(5, 13, 13)), m.size(100, 66), m.size(80, 64)
    x, image = (rows, depth), (1, 32, m.size(6, 4), 5)
    return m.choose(
        (x, (columns, depth), F.linear),
        (x, (depth, columns), torch.mm),
        (x, (2, depth, columns), lambda x, w: x @ w[m.below(2)]),
        ((2, *x), (2, depth, columns), torch.bmm),
        (image, (32, 32, 2, 3), F.conv2d),
    )


def _write(m, weight, new, owns_storage):
    def through_storage():
        weight.untyped_storage().copy_(new.clone().untyped_storage())

    m.choose(
        lambda: weight.copy_(new),
        lambda: weight.data.copy_(new),
        lambda: weight.neg_(),
        lambda: weight[m.below(len(weight))].fill_(1),
        lambda: weight.view(-1)[m.below(weight.numel())].sub_(1),
        lambda: weight.view(torch.int16).copy_(new.view(torch.int16)),
        lambda: torch.neg(new, out=weight),
        lambda: weight.tril_(),
        lambda: weight.masked_scatter_(new > 0, new),
        lambda: weight.index_fill_(0, m.indices([2], len(weight)), 1),
        lambda: torch._foreach_mul_([weight], [new]),
        *[
            through_storage,
            lambda: weight.set_(new.clone()),
            lambda: setattr(weight, "data", new.clone()),
        ]
        * owns_storage,
    )()


def reuse_weight(m):
    """A weight is packed at its third read, and again only if that copy has served eight."""
    stored, dtype = m.choose(
        *[(torch.float32, torch.float32)] * 3,
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.bfloat16),
    )
    input_shape, shape, layer = _layer(m)
    weight = m.numbers(shape, -1, 1, stored)
    # An argument of a replayed function may lie in a larger storage.
    if owns_storage := m.choose(True, False):
        weight = weight.clone()
        torch_kiln.sync()
    cuts = m.choose((False,), (True, False), (True, False, False, False))
    for turn, reads in enumerate(m.choose((2, 1), (4, 1), (4, 1), (4,), (12, 4, 1))):
        if turn > 0:
            # A graph that writes to a weight does not pack it.
            if m.choose(True, True, True, False):
                torch_kiln.sync()
            _write(m, weight, m.numbers(shape, -1, 1, stored), owns_storage)
        for x in m.numbers((reads, *input_shape), -1, 1, dtype):
            if m.choose(*cuts):
                torch_kiln.sync()
            m.read.append(layer(x, weight.to(dtype)))


MATMULS = (
    multiply_narrow,
    multiply_doubles,
    multiply_cast,
    multiply_groups,
    multiply_quantized,
    reuse_weight,
)
