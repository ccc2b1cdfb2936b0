"""Intercepts PyTorch's functions during an observed call, for what the device cannot see: proxies,
CPU tensors and backward passes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from torch_kiln._extension import core
from torch_kiln._replay.actions import RefusalError
from torch_kiln._replay.numbers import Number, call_with_values

_METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cpu", "is_cuda"),
    *("is_meta", "is_sparse", "is_nested", "size", "dim", "numel", "stride", "is_contiguous"),
    *("is_floating_point", "is_complex", "__len__", "__hash__"),
}
_MOVES = {"to": 0, "kiln": 0, "as_tensor": 0, "copy_": 1}  # the position of the source
# What these read from the CPU beside a kiln tensor is copied to the device, and not used otherwise.
_ACCEPT_CPU_OPERANDS = {
    *("linear", "bilinear", "matmul", "__matmul__", "mm", "bmm", "addmm", "embedding"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("add", "sub", "mul", "div", "eq", "__eq__", "where", "masked_fill"),
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_COUNTING = {
    "add_": "+",
    "__iadd__": "+",
    "_foreach_add_": "+",
    "mul_": "*",
    "__imul__": "*",
    "_foreach_mul_": "*",
}
_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_HARMLESS_NAMESPACES = ("aten::", "prim::", "profiler::", "_kiln::")


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors_in(each)


def _can_move_operands(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call runs on the device. A table on the CPU is read there."""
    deciding = args[1:2] if name == "embedding" else args
    is_on_device = any(each.device.type == "kiln" for each in _tensors_in(deciding))
    return is_on_device and kwargs.get("out") is None


def _operator_name(function: object) -> str:
    if not isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return ""
    packet: Any = getattr(function, "overloadpacket", function)
    return str(packet._qualified_op_name)


def _upstream(roots: list[Node]) -> set[Node]:
    """Without the leaves' nodes, which any pass may use."""
    seen: set[Node] = set()
    open_nodes: list[Node | None] = list(roots)
    while open_nodes:
        node = open_nodes.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            open_nodes += (each for each, _ in node.next_functions)
    return seen


class Watcher(TorchFunctionMode):
    def __init__(self, host_tensors: set[int], counts: dict[int, Number]) -> None:
        """Tensors are known by their identity."""
        super().__init__()
        self.is_paused = False
        self.refusal: RefusalError | None = None
        self.counts = counts  # what each of the optimizers' counters holds
        self.computed_with: set[int] = set()  # tensors of the host
        self.moved: set[int] = set()  # to the device
        self.has_seen_offsets = False
        self._host_tensors = host_tensors
        self._spent_roots: list[Node] = []
        self._spent: set[Node] | None = None

    def __torch_function__(
        self,
        function: Any,
        kinds: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or self.is_paused:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        hosts = {id(each) for each in _tensors_in((args, *kwargs.values()))} & self._host_tensors
        if hosts and hosts <= self.counts.keys():
            # It may have been counted beside a new one, or through another view.
            if name == "item" and self.counts[id(args[0])].value == args[0].item():
                return self.counts[id(args[0])]
            if name in _COUNTING and hosts == set(map(id, _tensors_in(args[0]))):
                return self._count(function, _COUNTING[name], args, kwargs)
        if hosts and name in _ACCEPT_CPU_OPERANDS and _can_move_operands(name, args, kwargs):
            args = tuple(map(self._moved, args))
            hosts &= set(map(id, _tensors_in((args, *kwargs.values()))))
        # The script has these, with their tensors of the host.
        is_table_call = _operator_name(function).startswith("kiln_embedding::") and not all(
            each.is_cpu for each in _tensors_in(args)
        )
        if not is_table_call:
            self._note_call(function, args, kwargs)
        result = call_with_values(function, args, kwargs)
        self.has_seen_offsets |= name == "storage_offset" or (
            name.startswith("as_strided") and (len(args) > 3 or "storage_offset" in kwargs)
        )
        if hosts and name not in _METADATA:
            source = args[_MOVES[name] :][:1] if name in _MOVES else ()
            is_move = is_table_call or (hosts == set(map(id, source)) and not result.is_cpu)
            (self.moved if is_move else self.computed_with).update(hosts)
        return result

    def _moved(self, value: object) -> object:
        """Moving it here shows that a replay may move other contents in its place."""
        if not isinstance(value, Tensor) or id(value) not in self._host_tensors or not value.dim():
            return value
        self.moved.add(id(value))
        return value.to("kiln")

    def _note_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name := _operator_name(function):
            if not name.startswith(_HARMLESS_NAMESPACES) and self.refusal is None:
                self.refusal = RefusalError(
                    f"an operator had to run at once ({name})", core.user_line()
                )
        elif function in _BACKWARD_PASSES:
            is_retained = kwargs.get("retain_graph")
            # A backward pass to a non-leaf tensor stops there.
            ends = _tensors_in(args[1] if function is torch.autograd.grad else kwargs.get("inputs"))
            is_whole = all(each.is_leaf for each in ends)
            if is_whole and not (
                kwargs.get("create_graph") if is_retained is None else is_retained
            ):
                self._spent_roots += (each.grad_fn for each in _tensors_in(args[0]) if each.grad_fn)

    def _count(
        self, function: Any, symbol: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        counters = list(_tensors_in(args[0]))
        operands = args[1] if isinstance(args[1], list) else [args[1]] * len(counters)
        plain = [each.value if type(each) is Number else each for each in operands]
        result = function(args[0], plain if isinstance(args[1], list) else plain[0], **kwargs)
        if kwargs.get("alpha", 1) != 1:
            self.computed_with.update(map(id, counters))
        for counter, operand in zip(counters, operands, strict=True):
            count = self.counts[id(counter)]
            form = f"{{}} {symbol} {{}}"
            if counter.dtype is torch.float32:
                form = f"to_float32({{}} {symbol} to_float32({{}}))"
            value = operand.item() if isinstance(operand, Tensor) else operand
            self.counts[id(counter)] = count.tape.compute(form, counter.item(), count, value)
        return result

    def is_spent(self, tensor: Tensor) -> bool:
        """Whether a backward pass from it would meet one that has run."""
        if self._spent is None:
            self._spent = _upstream(self._spent_roots)
        return tensor.grad_fn is not None and not self._spent.isdisjoint(
            _upstream([tensor.grad_fn])
        )

    def forget_passes(self) -> None:
        self._spent_roots, self._spent = [], None
