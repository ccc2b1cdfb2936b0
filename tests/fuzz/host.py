"""What scripts for the CPU do: arrays that share memory, CPU operands and CPU generators."""

import torch


def lend(m):
    """The array lives on while later instructions use the tensor."""
    x = m.any().detach()
    m.arrays.append(m.array_of(x.view(torch.int16) if x.dtype == torch.bfloat16 else x))


def through_array(m):
    if not m.arrays:
        lend(m)
    array = m.recent(m.arrays)
    m.read.append(array.new_empty(array.shape).copy_(array))
    if m.choose(True, False):
        array.fill_(m.choose(0, 1))
    if m.choose(True, False, False):
        m.arrays.pop(0)


def beside_host(m):
    x = m.any()
    host = m.download(m.beside(x, m.choose(None, x.dtype)))
    first, second = m.choose(list, reversed)([x, host])
    m.choose(
        lambda: m.keep(torch.maximum(first, second)),
        lambda: m.keep(torch.where(first > 0, first, second)),
        lambda: m.keep(torch.stack(torch.broadcast_tensors(first, second))),
        lambda: first.mul_(second),
        lambda: m.read.append(torch.mul(x, host, out=m.download(x))),
    )()
    m.read.append(host.clone())
    # Pending work must not see this.
    host.zero_()


def draw_on_host(m):
    generator = torch.Generator().manual_seed(m.choose(1, 2))
    m.any().random_(2, generator=generator)
    m.keep(torch.randperm(m.size(9), generator=generator, device=m.device))


HOST = (lend, through_array, beside_host, draw_on_host)
