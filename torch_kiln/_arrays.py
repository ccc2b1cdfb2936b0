"""The methods that expose a tensor's memory, as to NumPy, which PyTorch allows only on the CPU.

Each runs on a CPU tensor over the same memory, so its checks and its result are eager's.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils.dlpack import DLDeviceType

from torch_kiln._extension import core
from torch_kiln._frames import inline_only

# A compiled `numpy` would end by calling itself.
inline_only()

_Method = Callable[..., object]


def lend_memory() -> None:
    for name, on_device in _METHODS.items():
        setattr(Tensor, name, _extended(getattr(Tensor, name), on_device))


def _extended(original: _Method, on_device: _Method) -> _Method:
    @functools.wraps(original)
    def method(self: Tensor, *args: object, **kwargs: object) -> object:
        if has_torch_function_unary(self):
            return handle_torch_function(method, (self,), self, *args, **kwargs)
        # PyTorch has its own errors for sparse tensors and for wrappers.
        if self.is_cpu or not core.is_plain(self):
            return original(self, *args, **kwargs)
        return on_device(original, self, *args, **kwargs)

    return method


def _on_host(tensor: Any) -> Any:  # noqa: ANN401
    if not isinstance(tensor, Tensor) or tensor.device.type != "kiln":
        return tensor
    # A tracer intercepts detach(), and returns a placeholder that has no memory to share.
    return core.share_with_host(tensor.detach()).requires_grad_(tensor.requires_grad)


def _export(method: _Method, tensor: Tensor, *args: object, **kwargs: object) -> object:
    # Only `numpy` has this argument, which allows a copy.
    if kwargs.get("force") and core.native_device().type != "cpu":
        return method(tensor.cpu(), *args, **kwargs)
    return method(_on_host(tensor), *args, **kwargs)


def _write_elements(method: _Method, tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
    """For `apply_` and `map_`, which call a Python function on each element."""
    method(*map(_on_host, (tensor, *args)), **kwargs)
    return tensor


_METHODS: dict[str, _Method] = {
    "numpy": _export,
    "__dlpack__": _export,
    "__dlpack_device__": lambda *_: (DLDeviceType.kDLCPU, 0),
    "apply_": _write_elements,
    "map_": _write_elements,
    "map2_": _write_elements,
}
