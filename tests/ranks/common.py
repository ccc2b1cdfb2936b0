import contextlib

import torch
import torch.distributed as dist
from torch import nn

import torch_kiln
from tests.support import count

STEPS = 4


@contextlib.contextmanager
def joined():
    """Yields the rank."""
    torch_kiln.device()
    dist.init_process_group()
    yield dist.get_rank()
    assert count("KernelLaunch") > 0
    dist.barrier()
    dist.destroy_process_group()
    print("passed")


def make_model():
    """Two ranks cannot share its 33 and 5 rows equally."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 33), nn.LayerNorm(33), nn.GELU(), nn.Linear(33, 5))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer, rank=None, steps=range(STEPS), peek=lambda tensor: None):
    """A rank takes half of each batch on the device. Without one, this is the CPU's reference."""
    for step in steps:
        batch = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        output = model(batch if rank is None else batch.chunk(2)[rank].to("kiln"))
        peek(output)
        (output - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model


def weights_of_one_process(make_model=make_model):
    model = make_model()
    return train(model, make_optimizer(model)).state_dict()


def cut_on_one_rank(rank):
    """Reads values in the forward and in the backward pass."""

    def peek(tensor):
        if rank == 1:
            tensor.sum().item()
            tensor.register_hook(lambda gradient: gradient + 0 * gradient.sum().item())

    return peek
