"""`replay_generation()`: transformers' `generate()`, with each token replayed."""

from typing import TypeVar

from torch import nn

_Model = TypeVar("_Model", bound=nn.Module)


def replay_generation(model: _Model) -> _Model:
    """Replay greedy search and sampling in this model's `generate()`, while it is on the device.

    It takes a model of transformers, or a wrapper of one such as PEFT's, and returns it. The model
    itself is not changed. Calls that cannot be replayed run as they did.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model of transformers, got {type(model).__name__}")
    # Kiln does not depend on transformers.
    from torch_kiln._generation import hook

    hook.enlist(model)
    return model
