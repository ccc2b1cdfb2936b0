"""The cut after an optimizer's step, which gives a training loop the same graph on every turn."""

import torch

from torch_kiln._extension import core


def sync_after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Run the step of an optimizer with kiln parameters, unless a backward pass called it."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if torch._C._current_graph_task_id() >= 0 or all(p.device.type != "kiln" for p in parameters):
        return
    try:
        core.sync(False)
    except Exception:
        _forget_failed_state(optimizer)
        raise


def _forget_failed_state(optimizer: torch.optim.Optimizer) -> None:
    """Drop the state that a failed first step began, so that the next step starts it afresh."""
    for parameter, state in list(optimizer.state.items()):
        if any(torch.is_tensor(value) and core.holds_error(value) for value in state.values()):
            del optimizer.state[parameter]
