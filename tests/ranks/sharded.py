"""FSDP2 ends with one process's weights, also through a distributed checkpoint."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from tests.ranks import common
from tests.support import assert_identical, assert_same

FOLDER = Path(sys.argv[1])


def sharded():
    model = common.make_model()
    for part in (model[0], model[3], model):
        fully_shard(part)
    assert model[0].weight.device.type == "kiln"
    return model, common.make_optimizer(model)


def whole(model):
    return {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


with common.joined() as rank:
    model, optimizer = sharded()
    common.train(model, optimizer, rank, range(2))
    checkpoint.save(state_of(model, optimizer), checkpoint_id=FOLDER / "middle")
    common.train(model, optimizer, rank, range(2, common.STEPS), common.cut_on_one_rank(rank))
    assert_same(whole(model), dict(common.weights_of_one_process()))

    resumed, optimizer = sharded()
    state = state_of(resumed, optimizer)
    checkpoint.load(state, checkpoint_id=FOLDER / "middle")
    set_state_dict(
        resumed, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    common.train(resumed, optimizer, rank, range(2, common.STEPS))
    assert_same(whole(resumed), whole(model))

    checkpoint.async_save(model.state_dict(), checkpoint_id=FOLDER / "end").result()
    on_cpu = {name: torch.zeros_like(value) for name, value in whole(model).items()}
    checkpoint.load(on_cpu, checkpoint_id=FOLDER / "end")
    assert_identical(on_cpu, whole(model))
