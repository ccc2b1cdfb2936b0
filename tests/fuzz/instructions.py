"""What a program is made of. An instruction that eager refuses must be refused on the device."""

import operator

import torch
from torch.autograd import forward_ad
from torch.nn import functional

import torch_kiln
from tests.fuzz.host import HOST
from tests.fuzz.layers import HUGE_FILLS, LAYERS
from tests.fuzz.machine import DTYPES
from tests.fuzz.matmuls import MATMULS
from tests.fuzz.moves import MOVES

ONE_THREAD = 32768  # ATen shares a loop of this many elements
UNARY = (
    torch.neg,
    torch.abs,
    torch.relu,
    torch.floor,
    torch.sign,
    torch.clone,
    torch.square,
    torch.logical_not,
    torch.zeros_like,
    torch.Tensor.contiguous,
)
BINARY = (
    *(torch.add, torch.sub, torch.mul) * 3,
    torch.maximum,
    torch.minimum,
    torch.eq,
    torch.lt,
    torch.logical_and,
    torch.bitwise_xor,
    lambda x, y: x / (y.float().abs() + 1),
)
WRITES = (torch.Tensor.add_, torch.Tensor.sub_, torch.Tensor.mul_)


def _source(target, source):
    """A write over its own input depends on the loop's order, which only one thread keeps."""
    return source if target.numel() < ONE_THREAD else source.clone()


def create(m):
    m.keep(m.new())


def unary(m):
    m.keep(m.choose(*UNARY)(m.any()))


def binary(m):
    x = m.any()
    m.keep(m.choose(*BINARY)(*m.choose(list, reversed)([x, m.beside(x)])))


def with_scalar(m):
    function = m.choose(operator.add, operator.mul, operator.gt, torch.rsub, torch.clamp_max)
    m.keep(function(m.any(), m.scalar()))


def select(m):
    x = m.any()
    m.keep(torch.where(m.beside(x) > 0, x, m.beside(x)))


def cast(m):
    dtype = m.choose(*DTYPES)
    m.keep((m.any() if dtype.is_floating_point else m.small(m.any()).abs()).to(dtype))


def _window(m, x, dim, length):
    return x.narrow(dim, m.below(x.shape[dim] - length + 1), length)


def _view(m, x):
    dim = m.dim(x)
    return m.choose(
        lambda: x.transpose(dim, m.dim(x)),
        lambda: x.select(dim, m.below(x.shape[dim])),
        lambda: _window(m, x, dim, max(x.shape[dim] - m.choose(1, 2), 0)),
        lambda: x.movedim(dim, 0)[m.below(2) :: 2].movedim(0, dim),
        lambda: x.unsqueeze(dim),
        lambda: x.unsqueeze(0).expand(m.choose(2, 3), *x.shape),
        lambda: x.flatten(min(dim % x.dim(), max(x.dim() - 2, 0))),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.diagonal(),
        lambda: x.unfold(dim, 2, m.choose(1, 2) if 2 * x.numel() < ONE_THREAD else 2),
    )()


def view(m):
    m.keep(_view(m, m.any()))


def write(m):
    x = m.any()
    m.choose(
        lambda: m.choose(*WRITES)(x, _source(x, m.beside(x))),
        lambda: m.choose(*WRITES)(x, m.scalar()),
        lambda: x.copy_(_source(x, m.beside(x, x.dtype))),
        lambda: x.fill_(m.scalar()),
        lambda: x.masked_fill_(m.beside(x) > 0, 1),
        lambda: torch.mul(_source(x, m.beside(x, x.dtype)).expand_as(x), 2, out=x),
    )()


def overlap(m):
    """b[i] = f(b[j]), with windows that may be the same, apart or overlapping."""
    x = m.any()
    dim = m.dim(x)
    length = m.choose(1, x.shape[dim] // 2, max(x.shape[dim] - 1, 0))
    target, source = (_window(m, x, dim, length) for _ in range(2))
    if m.choose(True, True, False):
        source = m.choose(*UNARY)(source)
    m.choose(*WRITES, torch.Tensor.copy_, torch.Tensor.copy_)(target, _source(target, source))
    m.keep(_window(m, x, dim, length) + target)


def reduce(m):
    x, keepdim = m.any(), m.choose(True, False)
    result = m.choose(
        lambda: m.small(x).sum(m.dims(x), keepdim),
        lambda: m.small(x).sum(m.dim(x), keepdim),
        lambda: m.choose(torch.amax, torch.amin)(x, m.dims(x), keepdim),
        lambda: m.choose(torch.argmax, torch.argmin)(m.small(x), m.dim(x), keepdim),
        lambda: m.choose(torch.any, torch.all)(x, m.dim(x), keepdim),
    )()
    m.keep(result)
    if keepdim and m.choose(True, False):
        m.keep(m.choose(*BINARY)(x, result))


def center_columns(m):
    """Long and narrow, so that their lines are folded."""
    x = m.new((m.size(300, 128), m.size(9, 2)))
    x = m.choose(lambda: x, lambda: torch.maximum(x, m.beside(x)))()
    for _ in range(m.choose(1, 2)):
        x = m.choose(torch.minimum, torch.mul)(x, m.choose(torch.amax, torch.amin)(x, 0))
    m.keep(m.choose(lambda: x, lambda: x.amax(0))())


def scan(m):
    """These take eager's steps in eager's order, so they give its bits."""
    x = m.any()
    function = m.choose(torch.cumsum, torch.cumsum, torch.cumprod)
    m.keep(function(x, m.dim(x), dtype=m.choose(None, None, x.dtype, torch.float64)))


def join(m):
    x = m.any()
    parts = [x, *(m.beside(x).expand_as(x) for _ in range(m.choose(1, 2)))]
    m.keep(m.choose(torch.cat, torch.cat, torch.stack)(parts, m.dim(x)))


def index(m):
    x = m.any()
    dim = m.dim(x)
    size = x.shape[dim]
    if size > 0:
        picks = m.indices([m.choose(*m.sizes)], size)
        m.keep(
            m.choose(
                lambda: x.index_select(dim, picks),
                lambda: x.gather(dim, m.indices(x.shape, size)),
                lambda: x[(slice(None),) * (dim % x.dim()) + (picks - m.choose(0, size),)],
                lambda: x[m.indices([2, 1], x.shape[0]), m.indices([3], x.shape[1])],
                lambda: x[x > 0],
                lambda: x.tril(m.below(3) - 1),
                lambda: x.flip(dim),
            )()
        )


def product(m):
    x = m.small(m.any().float())
    m.keep(x @ m.new([x.shape[-1], m.choose(*m.sizes)], torch.float32))


def _unambiguous(x):
    """Eager's batch norm has a wrong gradient for channels-last memory whose dimensions of size 1
    have other strides than usual. test_kernels.py holds Kiln's to the formula."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if layout is None or x.is_contiguous() or not x.is_contiguous(memory_format=layout):
        return x
    usual = torch.empty(x.shape, memory_format=layout).stride()
    return x if x.stride() == usual else x.clone(memory_format=layout)


def _smooth_function(m, x):
    """Each keeps its result near 1 in size, and does not amplify an error in its input."""
    return m.choose(
        lambda: x.softmax(m.dim(x)),
        lambda: x.log_softmax(m.dim(x)) / 8,
        lambda: functional.layer_norm(x, x.shape[-1:], m.new(x.shape[-1:], x.dtype) / 4, eps=1.0),
        lambda: x * torch.rsqrt(x.square().mean(m.dim(x), keepdim=True) + 1),
        lambda: functional.batch_norm(_unambiguous(x), None, None, training=True, eps=1.0),
        lambda: x.mean(m.dims(x), m.choose(True, False)),
        lambda: x.masked_fill(m.new(x.shape, torch.bool), m.choose(*HUGE_FILLS[:2])).softmax(-1),
        lambda: x.var(m.dim(x), correction=0) / 16,
        lambda: m.choose(torch.tanh, torch.sigmoid, torch.sin, torch.erf, functional.gelu)(x),
        lambda: x * m.small(m.beside(x).float()) / 8,
        lambda: _view(m, x),
    )()


def smooth(m):
    m.close.append(_smooth_function(m, m.smooth()))


def backward(m):
    leaf = m.smooth().detach().clone().requires_grad_()
    x = leaf
    for _ in range(m.choose(1, 2, 3)):
        x = _smooth_function(m, x)
        if m.choose(True, False, False):
            x = x.clone()
            _view(m, x).mul_(0.5)
    (x * m.new(x.shape, x.dtype)).sum().backward()
    # The sum over a broadcast grows with its length, and its rounding error too.
    m.close += [
        x.detach(),
        leaf.grad * (max(leaf.numel(), 1) / max(x.numel(), leaf.numel(), 1)) / 4,
    ]


def _slice_in_zeros(m, like):
    part = zeros = m.choose(torch.zeros_like, lambda x: x.new_zeros(x.shape))(like)
    for _ in range(min(m.choose(1, 1, 2), zeros.dim()) if zeros.numel() else 0):
        dim = m.dim(part)
        index = m.below(part.size(dim))
        part = m.choose(part.select(dim, index), part.narrow(dim, index, 1))
    source = m.new(part.shape, part.dtype)
    part.copy_(source)
    m.choose(*[lambda: None] * 4, source.zero_, lambda: cut(m), lambda: m.keep(zeros))()
    return zeros


def add_slices(m):
    """As autograd adds up the gradients of a loop's slices."""
    like = m.any()
    total = m.choose(like.clone, lambda: _slice_in_zeros(m, like))()
    for _ in range(m.choose(1, 2, 4)):
        total = m.choose(total.add_, total.add_, total.add)(_slice_in_zeros(m, like))
    m.keep(total)


def tangent(m):
    """The constant's tangent is a zero tensor, which must not meet the NaN in its derivative."""
    x = m.small(m.any().float()).contiguous()
    constant = m.small(m.beside(x).float()).abs() + 1
    function = m.choose(
        lambda x: x**constant,
        lambda x: (x + torch.inf) / constant,
        lambda x: x.masked_fill(x > 0, torch.inf) * constant,
        lambda x: torch.lerp(x, constant, 0.25) - constant,
    )
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(x, m.new(x.shape, x.dtype)))
        m.checked.append(forward_ad.unpack_dual(result).tangent)


def drop(m):
    for pool in (m.exact, m.close):
        pool[:] = [x for x in pool[:-1] if m.choose(True, False, False)] + pool[-1:]


def cut(m):
    if m.choose(True, False):
        torch_kiln.sync()
    else:
        m.read.append(m.download(m.any()))


INSTRUCTIONS = {
    function.__name__: function
    for function in (
        create,
        unary,
        binary,
        with_scalar,
        select,
        cast,
        view,
        write,
        overlap,
        reduce,
        center_columns,
        scan,
        join,
        index,
        product,
        smooth,
        backward,
        add_slices,
        tangent,
        *HOST,
        *LAYERS,
        *MOVES,
        *MATMULS,
        drop,
        cut,
    )
}
