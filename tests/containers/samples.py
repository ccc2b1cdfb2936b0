"""Containers of every kind, and a view of them that does not depend on their operations."""

import torch
from torch.distributions import Normal
from torch.utils._pytree import tree_flatten_with_path

from torch_kiln.containers import TensorContainer, TensorDataClass, TensorDict, TensorDistribution


class Base(TensorDataClass):
    vector: torch.Tensor
    label: str = "state"


class State(Base):
    scalar: torch.Tensor
    extras: TensorDict | None = None


def leaf(*shape):
    """Positive, for `log` and `sqrt`."""
    return torch.rand(shape, dtype=torch.float64) + 0.5


def nested(shape, device=None):
    data = {
        "scalar": leaf(*shape),
        "matrix": leaf(*shape, 1, 3),
        "no_elements": leaf(*shape, 0),
        ("inner", "vector"): leaf(*shape, 2),
        ("inner", "empty"): {},
        "longer": TensorDict({"x": leaf(*shape, 2, 3), "empty": {}}, (*shape, 2)),
        "state": State(vector=leaf(*shape, 3), scalar=leaf(*shape), shape=shape),
    }
    return TensorDict(data, shape, device)


def state(shape, device=None):
    belief = TensorDistribution(Normal, loc=leaf(*shape, 2), scale=leaf(*shape, 2), event_dims=1)
    return State(
        vector=leaf(*shape, 3),
        scalar=leaf(*shape),
        extras={"belief": belief},
        shape=shape,
        device=device,
    )


def distribution(shape):
    return TensorDistribution(Normal, loc=leaf(*shape, 2), scale=leaf(*shape, 2), event_dims=1)


def empty(shape):
    return TensorDict({}, shape)


def leaves(container):
    found, _ = tree_flatten_with_path(container)
    return {tuple(key.key for key in path): tensor for path, tensor in found}


def outline(container, path=()):
    """Each container's type and batch shape, by its path."""
    found = {path: (type(container), tuple(container.shape))}
    for key, child in container._data.items():
        if isinstance(child, TensorContainer):
            found |= outline(child, (*path, key))
    return found


def assert_equal(actual, expected, exact=True):
    assert outline(actual) == outline(expected)
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(leaves(actual), leaves(expected), check_device=False, **tolerances)
