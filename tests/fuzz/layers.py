"""Instructions for convolutions, resampling, norms, attention and recurrence, with gradients.

Images hold small whole numbers, so most results are exact. Sizes are drawn as in the other
instructions, and then bounded.
"""

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.fuzz.machine import NARROW, REALS

HUGE_FILLS = (-1e9, torch.finfo(torch.float32).min, -torch.inf)


def _whole(m, *shape, dtype=torch.float32):
    """Eager may round a partial sum, so those of 16 bits must stay below 256."""
    most = 1 if dtype in NARROW else 2
    return m.numbers(shape, -most, most, dtype)


def _images(m, channels, least=1, dtype=torch.float32):
    shape = m.size(3), channels, m.size(least + 11, least), m.size(least + 11, least)
    x = _whole(m, *shape, dtype=dtype)
    return m.choose(
        lambda: x,
        lambda: x,
        lambda: x.contiguous(memory_format=torch.channels_last),
        lambda: x.mT,
    )()


def _with_gradients(m, function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    seed = _whole(m, *result.shape, dtype=result.dtype)
    return [result.detach(), *torch.autograd.grad(result, leaves, seed)]


def _mask(m, weight):
    """None, a causal one, or one on all filters but the first."""
    if first := m.choose(None, None, slice(None), slice(1, None)):
        weight[first, :, -1] = 0
    return weight


def convolve(m):
    groups, channels, filters = m.choose(
        (1, m.size(20), m.size(20)),
        (1, m.size(20), m.size(20)),
        (m.size(20, 2), 1, 1),
        (m.size(5, 2), m.size(9), m.size(26)),
        (m.size(5, 2), *[m.choose(4, 8, 16)] * 2),
        (2, 32, 33),
    )
    taps = m.choose(1, 2, 3, 3), m.choose(1, 3, 3, 4, 5, 7)
    settings = {
        "stride": (m.choose(1, 1, 2), m.choose(1, 1, 2, 3, 5)),
        "padding": (m.choose(0, 1, 2), m.choose(0, 1)),
        "dilation": m.choose(1, 1, 1, 2),
        "groups": groups,
    }
    dtype = m.choose(torch.float32, *REALS)
    function, shape = F.conv2d, (groups * filters, channels)
    if m.choose(True, False, False):
        function, shape = F.conv_transpose2d, (groups * channels, filters)
        settings["output_padding"] = [m.choose(0, each - 1) for each in settings["stride"]]
    weight = _mask(m, _whole(m, *shape, *taps, dtype=dtype))
    bias = _whole(m, groups * filters, dtype=dtype)
    inputs = _images(m, groups * channels, max(7, 2 * taps[1] - 1), dtype), weight, bias
    after = m.choose(torch.relu, torch.neg, lambda y: y)
    for result in _with_gradients(m, lambda *x: after(function(*x, **settings)), *inputs):
        m.keep(result)


def convolve_by_tiles(m):
    """Wide and large enough for Winograd's method."""
    channels, filters, padding = m.choose(32, 32, 48), m.choose(32, 32, 48), m.choose(0, 1, 1)
    shape = 1, channels, m.size(19, 16), m.size(19, 16)
    weight = m.numbers((filters, channels, 3, 3), 1, 16)

    def function(x, weight):
        return F.conv2d(x, weight, padding=padding)

    if m.choose(True, False):
        weight = _mask(m, 2 * weight - 17)
        m.read += _with_gradients(m, function, m.numbers(shape, -20, 20), weight)
        return

    # Nothing is negative, so each result is accurate to its own size, however small that is.
    def sparse(shape):
        return m.numbers(shape, 1, 999) / 7 * (m.numbers(shape, 0, m.choose(3, 300)) == 0)

    small = torch.where(m.numbers(weight.shape, 0, m.choose(1, 200)) == 0, 1e-12, weight / 3)
    leaves = [sparse(shape).requires_grad_(), small.requires_grad_()]
    result = function(*leaves)
    results = result.detach(), *torch.autograd.grad(result, leaves, sparse(result.shape))
    m.checked += [each.log() / 16 for each in results]


def _pooling(m):
    """Its function, and whether that is exact."""
    taps = m.choose(1, 2, 3, 3, 4), m.choose(2, 3)
    window = taps, (m.choose(1, 2, 3), m.choose(1, 2)), [m.choose(0, each // 2) for each in taps]
    ceil_mode, counts_padding, size = m.choose(True, False), m.choose(True, False), m.choose(1, 3)
    sizes, dilation = (m.size(9), m.size(9)), m.choose(1, 1, (1, 2))
    if m.choose(True, False):
        window = (m.choose(4, 7), m.choose(5, 8)), window[1], (2, 2)
    return m.choose(
        (lambda x: F.max_pool2d(x, *window, ceil_mode=ceil_mode), True),
        (lambda x: F.max_pool2d(x, 2, window[1], 1, dilation, ceil_mode), True),
        (lambda x: F.adaptive_max_pool2d(x, sizes), True),
        (lambda x: F.adaptive_avg_pool2d(x, sizes), False),
        (lambda x: F.avg_pool2d(x, *window, ceil_mode, counts_padding), False),
        (lambda x: F.adaptive_avg_pool2d(x, size), False),
    )


def _upsampling(m):
    scales = (2, 2, 0.5, 4, 3, 1.5, 2.02, 1.01, 0.7)
    amount = m.choose(
        {"scale_factor": m.binding.choice(scales)},
        {"scale_factor": (m.binding.choice(scales), m.binding.choice(scales))},
        {"size": (m.size(70), m.size(70))},
    )
    mode = m.choose("nearest", "nearest", "nearest-exact", "bilinear")
    if mode == "bilinear":
        amount["align_corners"] = m.choose(True, False)
    return lambda x: F.interpolate(x, mode=mode, **amount), mode != "bilinear"


def resample(m):
    """Pooling or upsampling, alone or where the layout pass finds it between convolutions."""
    function, is_exact = m.choose(_pooling, _upsampling)(m)
    channels = m.choose(2, 4, 9)
    # Past a height and width of 128 together, ATen's choice of a kernel depends on the layout.
    x = m.choose(
        lambda: _images(m, channels, 4), lambda: _whole(m, 1, channels, 4, m.size(140, 64))
    )()
    if m.choose(True, False):
        x = x.masked_fill(x < 0, m.choose(0, *HUGE_FILLS)) if is_exact else x
        results = _with_gradients(m, function, x)
    else:
        weights = _whole(m, channels, channels, 1, 1), _whole(m, 3, channels, 1, 1)
        results = _with_gradients(
            m, lambda x, first, last: F.conv2d(function(F.conv2d(x, first)), last), x, *weights
        )
    if is_exact:
        m.read += results
    else:
        # A weight's gradient is a sum over all pixels, and its rounding error grows with them.
        scale = 16 * max(results[0].numel(), x.numel()) ** 0.5
        m.checked += [each / 16 for each in results[:2]] + [each / scale for each in results[2:]]


def normalize(m):
    """Group or instance norm, alone or where the layout pass finds it between convolutions."""
    groups, members = m.choose(1, 2, 3), m.size(6)
    channels = groups * members
    norm = m.choose(
        lambda x, weight, bias: F.group_norm(x, groups, weight, bias, eps=0.5),
        lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias, eps=0.5),
    )
    after = m.choose(F.silu, lambda y: y, lambda y: F.glu(torch.cat([y, -y], 1), 1))
    inputs = _images(m, channels, 2), _whole(m, channels), _whole(m, channels)
    if m.choose(True, False):
        results = _with_gradients(m, lambda *x: after(norm(*x)), *inputs)
    else:
        first, last = _whole(m, channels, channels, 1, 1), _whole(m, 3, channels, 1, 1) / 8
        results = _with_gradients(
            m, lambda x, *rest: F.conv2d(after(norm(F.conv2d(x, first), *rest)), last), *inputs
        )
    # A parameter's gradient is a sum over all pixels.
    m.checked += [*results[:2], *(each / inputs[0].numel() ** 0.5 for each in results[2:])]


# Each with whether it is exact.
BETWEEN_SEQUENCES = {
    "relu": (torch.relu, True),
    "in place": (lambda y: y.mul_(2).add_(y.detach().sign()), True),
    "pad": (lambda y: F.pad(y, (2, 1), "reflect"), True),
    "roll": (lambda y: y.roll(3) + y.flip(1), True),
    "cat": (lambda y: torch.cat([y, -y], 2), True),
    "cumsum": (lambda y: y.cumsum(2), True),
    "sort": (lambda y: y.sort(dim=2, stable=True).values * 2, True),
    "gather": (lambda y: y.gather(2, y.detach().long().remainder(3)), True),
    "pool": (lambda y: F.max_pool1d(y, 2), True),
    "upsample": (lambda y: F.interpolate(y, scale_factor=2), True),
    "group norm": (lambda y: F.gelu(F.group_norm(y, 2, eps=0.5)), False),
    "batch norm": (lambda y: F.batch_norm(y, None, None, training=True, eps=0.5), False),
    "layer norm": (lambda y: F.layer_norm(y, y.shape[1:], eps=0.5), False),
    "softmax": (lambda y: (y / 8).softmax(1), False),
}


def through_sequences(between):
    return lambda x, first, last: F.conv1d(between(F.conv1d(x, first)), last)


def convolve_sequences(m):
    """An operator where the layout pass finds it between two convolutions of one axis."""
    between, is_exact = m.choose(*BETWEEN_SEQUENCES.values())
    channels = m.choose(2, 4, 18)
    x = _whole(m, m.size(3), 2, m.size(40, 8))
    weights = _whole(m, channels, 2, 3), _whole(m, 3, channels, 2)
    results = _with_gradients(m, through_sequences(between), x, *weights)
    if is_exact:
        m.read += results
    else:
        m.checked += [each / (4 * x.numel() ** 0.5) for each in results]


def _attention_mask(m, batch, queries, keys, has_dropout):
    shape = m.choose((batch, 1, 1, keys), (queries, keys), (batch, 1, queries, 1))
    is_seen = m.numbers(shape, 0, m.choose(1, 3)) > 0
    # Without dropout, eager's own gradient has only the digits that this fill leaves its logsumexp.
    fill = m.choose(*HUGE_FILLS, *[-1e4] * has_dropout)
    return m.choose(
        dict,
        lambda: {"is_causal": True},
        lambda: {"attn_mask": is_seen},
        lambda: {"attn_mask": torch.where(is_seen, 0.0, fill)},
        lambda: {"attn_mask": torch.where(is_seen, _whole(m, *shape), fill)},
    )()


def attend(m):
    batch, key_heads, group = m.size(2), m.choose(1, 2), m.choose(1, 1, 2)
    queries, keys, width = m.size(50), m.size(70), m.choose(4, 5, 16)

    def heads(count, length):
        return m.choose(
            lambda: _whole(m, batch, count, length, width),
            lambda: _whole(m, batch, length, count, width).transpose(1, 2),
        )()

    # So small a rate drops nothing, and the two random streams do not matter.
    dropout = m.choose(0, 1e-12)
    # With this scale the scores are exact, and a fill rounds them in one way only.
    settings = {"dropout_p": dropout, "scale": 0.25, "enable_gqa": group > 1}
    settings |= _attention_mask(m, batch, queries, keys, dropout > 0)
    inputs = heads(key_heads * group, queries), heads(key_heads, keys), heads(key_heads, keys)
    result, *gradients = _with_gradients(
        m, lambda *x: F.scaled_dot_product_attention(*x, **settings), *inputs
    )
    # Without dropout, each key of a row that is wholly filled has the weight 1 in the gradient.
    m.checked += [result, *(each / (1 if dropout else keys) for each in gradients)]


def _cache_mask(m, batch, heads, queries, keys, dtype):
    """Padding on the left, holes, and a tail that is not yet filled."""
    shape = m.choose((1, 1, 1), (batch, 1, 1), (1, 1, queries), (batch, heads, queries))
    positions = m.upload(torch.arange(keys))
    is_seen = positions < m.indices([*shape, 1], m.below(keys + 1) + 2)
    if m.choose(True, False):
        is_seen &= positions >= m.indices([*shape, 1], keys // 2)
    if m.choose(True, False, False):
        is_seen &= m.numbers([*shape, keys], 0, 3) > 0
    return m.choose(
        lambda: is_seen,
        lambda: torch.where(is_seen, _whole(m, *shape, keys, dtype=dtype), -torch.inf),
        lambda: None,
    )()


def attend_to_cache(m):
    """Up to four queries have a kernel of their own, which splits the keys into runs of 64."""
    dtype, batch, key_heads, group = m.choose(*REALS), m.size(2), m.choose(1, 2), m.choose(1, 3)
    queries, keys, width = m.size(m.choose(4, 4, 30)), m.size(310), m.choose(5, 16, 33)
    keys += m.choose(0, 60, 125)

    def cache():
        return m.choose(
            lambda: _whole(m, batch, key_heads, keys + 3, width, dtype=dtype)[:, :, :keys],
            lambda: _whole(m, batch, keys, key_heads, width, dtype=dtype).transpose(1, 2),
        )()

    def function(*inputs):
        return F.scaled_dot_product_attention(*inputs, mask, scale=0.25, enable_gqa=True)

    mask = _cache_mask(m, batch, key_heads * group, queries, keys, dtype)
    inputs = _whole(m, batch, key_heads * group, queries, width, dtype=dtype), cache(), cache()
    results = (
        _with_gradients(m, function, *inputs) if m.choose(True, False) else [function(*inputs)]
    )
    # Eager rounds its weights to 16 bits, so there the tolerance becomes twice the epsilon.
    scale = min(1, 1e-4 / (2 * torch.finfo(dtype).eps))
    # The gradients of keys and values are sums over the queries that share them.
    scales = scale, *[scale / (group * queries) ** 0.5 / 2] * 3
    m.checked += [each.float() * factor for each, factor in zip(results, scales, strict=False)]


def recur(m):
    """A recurrent layer, with weights so small that no turn amplifies an error."""
    function, gates, state_count = m.choose(
        (torch.lstm, 4, 2), (torch.gru, 3, 1), (torch.rnn_tanh, 1, 1)
    )
    length, batch, width, hidden = m.size(6), m.size(9), m.size(18), m.size(18)
    lengths = sorted((1 + m.below(length) for _ in range(batch)), reverse=True)
    is_packed = m.choose(False, True)
    layers, directions = m.choose(1, 1, 2), m.choose(1, 1, 2)
    has_biases, is_batch_first = m.choose(True, True, False), m.choose(True, False)
    shapes = [
        (gates * hidden, *columns)
        for layer in range(layers)
        for _ in range(directions)
        for columns in ([hidden * directions if layer else width], [hidden], *[[]] * 2 * has_biases)
    ]
    weights = [_whole(m, *shape) / 16 for shape in shapes]
    states = [_whole(m, layers * directions, batch, hidden) / 2 for _ in range(state_count)]
    x = _whole(m, length, batch, width)
    used = m.choose(slice(None), slice(1), slice(1, None))

    def run(x, *rest):
        state = rest[:2] if state_count == 2 else rest[0]
        settings = state, rest[state_count:], has_biases, layers, 0.0, True, directions == 2
        x = x.transpose(0, int(is_batch_first))
        if is_packed:
            packed = pack_padded_sequence(x, lengths, is_batch_first)
            data, *last = function(packed.data, packed.batch_sizes, *settings)
            results = pad_packed_sequence(packed._replace(data=data), is_batch_first)[0], *last
        else:
            results = function(x, *settings, is_batch_first)
        return torch.cat([each.flatten() for each in results[used]])

    # The layouts of eager's gradients depend on the library that it takes.
    m.checked += [each.flatten() / 4 for each in _with_gradients(m, run, x, *states, *weights)]


LAYERS = (
    convolve,
    convolve_by_tiles,
    convolve_sequences,
    resample,
    normalize,
    attend,
    attend_to_cache,
    recur,
)
