"""Which optimizers' steps become part of a script. A replay calls the others' own `step()`."""

from torch import Tensor, optim
from torch.optim import optimizer as base

# Their Python only does arithmetic on hyperparameters and counts of steps.
FOLLOWED = {
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.Muon,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
}

GLOBAL_HOOKS = (base._global_optimizer_pre_hooks, base._global_optimizer_post_hooks)


def is_followed(optimizer: optim.Optimizer) -> bool:
    # Kiln has one of each.
    has_hooks = (
        any(len(hooks) > 1 for hooks in GLOBAL_HOOKS)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    )
    return (
        type(optimizer) in FOLLOWED
        and not has_hooks
        and all(map(_has_plain_numbers, optimizer.param_groups))
    )


def _has_plain_numbers(group: dict[str, object]) -> bool:
    """The host reads a tensor among the hyperparameters, unless the step stays on the device."""
    stays = group.get("capturable") or group.get("fused")
    values = (
        value
        for key, entry in group.items()
        if key != "params"
        for value in (entry if isinstance(entry, tuple | list) else (entry,))
    )
    return not any(isinstance(value, Tensor) and (value.is_cpu or not stays) for value in values)
