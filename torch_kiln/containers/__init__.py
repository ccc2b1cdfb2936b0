"""Nested containers of tensors that share a batch shape. They work on any device."""

from torch.serialization import add_safe_globals as _add_safe_globals

from torch_kiln.containers._container import TensorContainer
from torch_kiln.containers._dataclass import TensorDataClass
from torch_kiln.containers._dict import TensorDict
from torch_kiln.containers._distribution import TensorDistribution
from torch_kiln.containers._families import StraightThroughOneHot, TanhNormal
from torch_kiln.containers._higher_order import teach_dynamo as _teach_dynamo

__all__ = [
    "StraightThroughOneHot",
    "TanhNormal",
    "TensorContainer",
    "TensorDataClass",
    "TensorDict",
    "TensorDistribution",
]

# Pickles name a class by its module, and have to outlive the layout of the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__
    _add_safe_globals([globals()[_name]])

_teach_dynamo()
