"""`torch.ao.quantization.quantize_dynamic`, whose modules keep their weights in opaque objects.

A Linear that moves to the device takes another class, with its weight in plain tensors. The other
modules stay as they are, and their operators run at once on the CPU's kernels.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.intrinsic.quantized import dynamic as fused
from torch.ao.nn.quantized import dynamic
from torch.ao.nn.quantized.modules.linear import LinearPackedParams
from torch.ao.quantization.quantization_mappings import DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS

from torch_kiln._frameworks import quantize_dynamic_operators as operators

# Other engines quantize their inputs differently.
_ENGINES = ("x86", "fbgemm")


class _Weights(LinearPackedParams):
    """None of its tensors is a buffer, which `half()` would round and `state_dict()` would list."""

    def __init__(self, packed: Any) -> None:
        nn.Module.__init__(self)
        self.training, self.dtype = packed.training, packed.dtype
        self.set_weight_bias(*packed._weight_bias())

    def set_weight_bias(self, weight: Tensor, bias: Tensor | None) -> None:
        self.bias = None if bias is None else bias.detach().to("kiln", copy=True)
        if self.dtype is torch.float16:
            largest = torch.finfo(torch.float16).max
            self.values = weight.detach().cpu().clamp(-largest, largest).half().to("kiln")
            return
        self.values = weight.int_repr().to("kiln")
        self.is_per_channel = weight.qscheme() is not torch.per_tensor_affine
        if self.is_per_channel:
            scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        else:
            scales, zeros = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
        self.scales = scales.float().to("kiln")
        self.zeros = zeros.int().to("kiln") if zeros.any() else None

    def _weight_bias(self) -> tuple[Tensor, Tensor | None]:
        """On the CPU, since the device has no quantized dtypes."""
        values, bias = self.values.cpu(), None if self.bias is None else self.bias.cpu()
        if self.dtype is torch.float16:
            return values.float(), bias
        scales = self.scales.cpu().double()
        zeros = torch.zeros(len(scales)) if self.zeros is None else self.zeros.cpu()
        if self.is_per_channel:
            return torch._make_per_channel_quantized_tensor(values, scales, zeros.long(), 0), bias
        return torch._make_per_tensor_quantized_tensor(values, float(scales), int(zeros)), bias

    def packed(self) -> LinearPackedParams:
        packed = LinearPackedParams(self.dtype)
        packed.set_weight_bias(*self._weight_bias())
        return packed.train(self.training)


class _Linear(dynamic.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weights: Any = self._packed_params
        if x.dtype is not torch.float32:
            raise RuntimeError(f"a dynamically quantized Linear takes float32, and not {x.dtype}")
        with torch.no_grad(), torch.autocast("kiln", enabled=False):
            rows = x.flatten(0, -2)
            if weights.dtype is torch.float16:
                y: Tensor = rows @ weights.values.t().float()
            else:
                # Checkpoints from before version 4 use all eight bits of the input.
                top = 127 if (self.version or 0) >= 4 or isinstance(self, _LinearReLU) else 255
                y = operators.matmul(rows, weights.values, weights.scales, weights.zeros, top)
            if weights.bias is not None:
                y = y + weights.bias
            return y.view(*x.shape[:-1], y.shape[1])

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Files have PyTorch's own class, and an empty tensor that says where it belongs."""
        twin = nn.Module.__new__(type(self))
        vars(twin).update(vars(self), _modules=dict(self._modules))
        _move_off_device(twin)
        return nn.Module.to, (twin, torch.empty(0, device="kiln"))


class _LinearReLU(_Linear, fused.LinearReLU):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu()


_ON_DEVICE: dict[type, type] = {dynamic.Linear: _Linear, fused.LinearReLU: _LinearReLU}
_OFF_DEVICE = {ours: theirs for theirs, ours in _ON_DEVICE.items()}


def _move_off_device(linear: Any) -> None:
    linear._packed_params = linear._packed_params.packed()
    linear.__class__ = _OFF_DEVICE[type(linear)]


def _apply(linear: Any, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    was_on_device = type(linear) in _OFF_DEVICE
    probe = torch.empty(0, dtype=torch.int8, device="kiln" if was_on_device else "cpu")
    if function(probe).device.type != "kiln":
        if was_on_device:
            _move_off_device(linear)
    elif type(linear) in _ON_DEVICE and torch.backends.quantized.engine in _ENGINES:
        linear._packed_params = _Weights(linear._packed_params)
        linear.__class__ = _ON_DEVICE[type(linear)]
    return nn.Module._apply(linear, function, recurse)


def _twin_on_cpu(module: nn.Module) -> nn.Module:
    """The module itself must not move, since others may share its parameters."""
    twin = copy.copy(module)
    twin._parameters = {
        name: None if each is None else nn.Parameter(each.detach().cpu(), each.requires_grad)
        for name, each in module._parameters.items()
    }
    twin._buffers = {
        name: None if each is None else each.cpu() for name, each in module._buffers.items()
    }
    twin._modules = {name: _twin_on_cpu(each) for name, each in module.named_children()}
    if (qconfig := getattr(module, "qconfig", None)) and qconfig.weight:
        # Its observers are made on the module's device.
        vars(twin)["qconfig"] = qconfig._replace(weight=lambda: qconfig.weight().cpu())
    return twin


def follow_the_device(quantize: Any) -> None:
    original = quantize.swap_module

    @functools.wraps(original)
    def swap_module(mod: nn.Module, mapping: Any, *args: Any, **kwargs: Any) -> Any:
        """Weights are quantized on the CPU, where PyTorch has the quantized dtypes."""
        target = mapping.get(quantize.type_before_parametrizations(mod))
        if (
            getattr(mod, "qconfig", None) is None
            or target not in DEFAULT_DYNAMIC_QUANT_MODULE_MAPPINGS.values()
            or not any(each.device.type == "kiln" for each in mod.parameters())
        ):
            return original(mod, mapping, *args, **kwargs)
        return original(_twin_on_cpu(mod), mapping, *args, **kwargs).to("kiln")

    quantize.swap_module = swap_module
    dynamic.Linear._apply = _apply  # type: ignore[method-assign]
