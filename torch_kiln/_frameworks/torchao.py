"""torchao's quantized weights on the device.

torchao treats an unknown device as a GPU, and dequantizes some weights whole. This module replaces
its tensors' handlers, and forwards calls on other devices to the original ones.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn import functional

from torch_kiln._extension import core
from torch_kiln._frameworks import torchao_operators as operators

_RELEASE = "0.18."

_Handler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
# It gives None for a call that torchao's own handler should take.
_Operator = Callable[[Any, Any, dict[str, Any]], Tensor | None]


def _for_known_release(apply: Callable[[Any], None]) -> Callable[[Any], None]:
    """transformers imports whichever torchao is installed, and its internals change often."""

    @functools.wraps(apply)
    def apply_if_known(module: Any) -> None:
        if getattr(sys.modules["torchao"], "__version__", "").startswith(_RELEASE):
            apply(module)

    return apply_if_known


def _is_on_device(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.device.type == "kiln"


def _take_over(kind: Any, function: object, operator: _Operator) -> None:
    is_aten = isinstance(function, torch._ops.OpOverload)
    table = (kind._ATEN_OP_TABLE if is_aten else kind._TORCH_FN_TABLE)[kind]
    original: _Handler = table[function]
    position = 0 if function is torch.ops.aten.embedding.default else 1

    def handle(function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 and isinstance(weight := args[position], kind) and _is_on_device(weight):
            result = operator(weight, (args[1 - position], *args[2:]), kwargs)
            if result is not None:
                return result
        return original(function, types, args, kwargs)

    table[function] = handle


def _take_over_linear(kind: Any, linear: Callable[..., Tensor | None]) -> None:
    def operator(weight: Any, args: Any, _: Any) -> Tensor | None:
        is_plain = weight.dim() == 2 and args[0].dim() > 0 and args[0].shape[-1] == weight.shape[1]
        return linear(args[0], weight, args[1] if len(args) > 1 else None) if is_plain else None

    for function in (functional.linear, torch.ops.aten.linear.default):
        _take_over(kind, function, operator)


def _embed(weight: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    return operators.embedding(
        args[0], weight, kwargs.get("max_norm"), kwargs.get("norm_type", 2.0)
    )


@_for_known_release
def let_dynamo_trace(_: Any) -> None:
    torch.library.register_fake(
        "_kiln::_grouped_int8_mm", operators.shape_of_grouped_matmul, allow_override=True
    )


@_for_known_release
def run_int8(module: Any) -> None:
    def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        return operators.int8_linear(module, x, weight, bias)

    _take_over_linear(module.Int8Tensor, linear)
    _take_over(module.Int8Tensor, torch.ops.aten.embedding.default, _embed)


@_for_known_release
def run_intx(module: Any) -> None:
    def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        return operators.intx_linear(module, x, weight, bias)

    _take_over_linear(module.IntxUnpackedToInt8Tensor, linear)
    _take_over(module.IntxUnpackedToInt8Tensor, functional.embedding, _embed)


@_for_known_release
def run_int4(module: Any) -> None:
    """Weights are packed on the CPU: torchao requires it, and HQQ reads a value per iteration."""

    def from_hp(original: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weight = args[0] if args else kwargs.pop("w")
        if not _is_on_device(weight):
            return original(weight, *args[1:], **kwargs)
        return original(weight.detach().cpu(), *args[1:], **kwargs).to(weight.device)

    wrapt.wrap_function_wrapper(module, "Int4OpaqueTensor.from_hp", from_hp)
    _take_over_linear(module.Int4OpaqueTensor, operators.int4_linear)


@_for_known_release
def refuse_int4_for_gpus(quant_api: Any) -> None:
    """torchao would ask for a library to be installed, which cannot help."""

    def quantize(original: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_on_device(args[0] if args else None):
            raise NotImplementedError(
                "kiln: the formats of Int4WeightOnlyConfig are for GPUs. Use"
                " PrototypeInt4WeightOnlyConfig from torchao.prototype.quantization.int4"
            )
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(quant_api, "_int4_weight_only_quantize_tensor", quantize)


@_for_known_release
def release_float_weights(utils: Any) -> None:
    """While a weight's quantization is pending, the trace keeps the float weight too."""

    def run_pending(_module: torch.nn.Module, _name: str, parameter: object) -> None:
        if isinstance(parameter, utils.TorchAOBaseTensor) and _is_on_device(parameter):
            core.sync(False)

    torch.nn.modules.module.register_module_parameter_registration_hook(run_pending)
