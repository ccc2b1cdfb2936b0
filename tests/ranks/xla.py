"""A data-parallel script for PyTorch/XLA."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
from torch_xla import runtime as xr


def trained(model, batch, step):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        step(optimizer)
    return model.weight.cpu()


def main(index, folder):
    assert (index, 2) == (xr.global_ordinal(), xr.world_size())
    assert xm.is_master_ordinal() == (index == 0)
    x = torch.tensor([index + 2.0], device="xla", requires_grad=True)
    total = xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5)
    (total * (index + 1)).sum().backward()
    assert (x.item(), total.item(), x.grad.item()) == (index + 2, 2.5, 1.5)
    assert xm.all_reduce(xm.REDUCE_MAX, x, groups=[[0], [1]]).item() == index + 2
    xm.all_reduce(xm.REDUCE_MUL, [x])
    assert x.item() == 6
    assert xm.mesh_reduce("tag", index + 1, sum) == 3
    assert xm.rendezvous("tag", bytes([index])) == [b"\0", b"\1"]

    # Now the script makes the group, with PyTorch/XLA's names.
    dist.destroy_process_group()
    dist.init_process_group(
        "xla", store=dist.FileStore(str(folder / "store")), rank=index, world_size=2
    )
    torch.manual_seed(0)
    batch, reference = torch.randn(8, 4), torch.nn.Linear(4, 2)
    model = torch.nn.Linear(4, 2).to("xla")
    if index == 0:
        model.load_state_dict(reference.state_dict())
    xm.broadcast_master_param(model)
    torch.testing.assert_close(
        trained(model, batch.chunk(2)[index].to("xla"), xm.optimizer_step),
        trained(reference, batch, lambda optimizer: optimizer.step()),
    )
    xm.save(index, folder / f"{index}.pt")
    xm.rendezvous("saved")
    assert [path.name for path in folder.glob("*.pt")] == ["0.pt"]
    xm.master_print("the master speaks")
    print("passed")


if __name__ == "__main__":
    torch_xla.launch(main, args=(Path(sys.argv[1]),))
