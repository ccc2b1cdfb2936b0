"""`scan_layers`: a stack of layers, of which equal ones share a capture.

Each layer replays it on its own weights, so nothing is stacked or copied.
"""

import collections
import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils import _pytree as pytree

from torch_kiln._extension import core
from torch_kiln._scan.body import (
    Body,
    device_to_capture,
    is_last_backward,
    refuse_second_order,
    resolved,
    warn_uncaptured,
    with_strides,
    without_zeros,
)
from torch_kiln._scan.configuration import Configuration
from torch_kiln._tracing import storage_of


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: object,
    *,
    is_layer_pure: bool = False,
) -> Any:  # noqa: ANN401
    """Return `nn.Sequential(*layers)(input_data)`.

    `is_layer_pure` promises that a layer's operators depend only on its attributes and on the
    layout of its input, and that its Python has no side effects. Layers with equal settings then
    share one run of that Python, in the forward and the backward pass.
    """
    stack = list(layers)
    for at, layer in enumerate(stack):
        if not isinstance(layer, torch.nn.Module):
            raise TypeError(f"scan_layers: layer {at} is a {type(layer).__name__}, not a Module")
    device = device_to_capture(_tensors_in(input_data)) if is_layer_pure else None
    if device is None:
        for layer in stack:
            input_data = layer(input_data)
        return input_data

    configurations = [Configuration(device, layer) for layer in stack]
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(each.key, len(numbers)) for each in configurations]
    counts = collections.Counter(kinds)
    specs: list[pytree.TreeSpec] = []
    captured: dict[Hashable, _CapturedLayer | Exception] = {}
    for layer, configuration, kind in zip(stack, configurations, kinds, strict=True):
        if counts[kind] == 1 or device_to_capture(_tensors_in(input_data)) != device:
            input_data = layer(input_data)
            continue
        given = _Input(device, input_data)
        if given.spec not in specs:
            specs.append(given.spec)
        key = kind, specs.index(given.spec), given.configuration.key
        if key not in captured:
            try:
                captured[key] = _CapturedLayer(layer, configuration, given)
            except Exception as error:
                captured[key] = error.with_traceback(None)
        capture = captured[key]
        if isinstance(capture, Exception):
            # If the fault is the layer's own, this raises it.
            input_data = layer(input_data)
            name = type(layer).__name__
            warn_uncaptured(f"scan_layers: each {name} ran by itself, since it", capture, 2)
        else:
            input_data = capture.run(layer, configuration, given)
    return input_data


def _tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _replace_tensors(leaves: list[Any], tensors: Iterable[Tensor]) -> list[Any]:
    given = iter(tensors)
    return [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


class _Input:
    def __init__(self, device: torch.device, value: object) -> None:
        self.device, self.value = device, value
        self.leaves, self.spec = pytree.tree_flatten(value)
        self.tensors = _tensors_in(self.leaves)
        self.configuration = Configuration(device, *self.leaves)


class _CapturedLayer:
    """The constructor traces the layer, and computes nothing."""

    def __init__(self, layer: torch.nn.Module, configuration: Configuration, given: _Input) -> None:
        tracer = core.Tracer(given.device)
        # The key is valid only while what it names by identity lives.
        self._named = [leaf for leaf in given.leaves if not isinstance(leaf, Tensor)]
        distinct = list({id(tensor): tensor for tensor in given.tensors}.values())
        if len(distinct) != len(given.configuration.tensors):
            raise RuntimeError("its input holds tensors in a container that is not a pytree")
        tracks = torch.is_grad_enabled()
        shown = {
            id(tensor): tracer.placeholder(tensor).requires_grad_(tracks and tensor.requires_grad)
            for tensor in distinct
        }
        inputs = list(shown.values())

        def call() -> list[Tensor]:
            leaves = _replace_tensors(given.leaves, [shown[id(each)] for each in given.tensors])
            self._leaves, self._spec = pytree.tree_flatten(layer(given.spec.unflatten(leaves)))
            others = [leaf for leaf in self._leaves if not isinstance(leaf, Tensor)]
            if not all(map(self._is_constant, others)):
                raise RuntimeError("it returns an object that is not a pytree of tensors")
            # An input that it returns unchanged, such as a mask, stays the same tensor object.
            positions = {id(tensor): at for at, tensor in enumerate(inputs)}
            outputs = []
            for tensor in _tensors_in(self._leaves):
                if id(tensor) not in positions:
                    positions[id(tensor)] = len(positions)
                    outputs.append(tensor if tracer.is_new(tensor) else tensor.clone())
            self._results = [positions[id(tensor)] for tensor in _tensors_in(self._leaves)]
            return outputs

        with _keeping_attributes(configuration.modules):
            self._body = Body(tracer, inputs, call)
            self._body.finish(is_loop=False)
        self._outside = _positions(self._body.outside, configuration.tensors)
        self._tracked = _positions(self._body.tracked, configuration.tensors)

    def _is_constant(self, leaf: object) -> bool:
        is_plain = leaf is None or isinstance(leaf, int | float | str | torch.dtype | torch.device)
        return is_plain or any(leaf is other for other in self._named)

    def run(self, layer: torch.nn.Module, configuration: Configuration, given: _Input) -> object:
        def own(positions: list[int | Tensor]) -> list[Tensor]:
            return [configuration.tensors[at] if isinstance(at, int) else at for at in positions]

        inputs, outside = given.configuration.tensors, own(self._outside)
        if not self._body.forward.accepts(inputs + outside):
            return layer(given.value)
        outputs = _Layer.apply(self._body, inputs + outside, *inputs, *own(self._tracked))
        tensors = [*inputs, *outputs]
        leaves = _replace_tensors(self._leaves, [tensors[at] for at in self._results])
        return self._spec.unflatten(leaves)


def _positions(used: list[Tensor], own: list[Tensor]) -> list[int | Tensor]:
    """Where each tensor is among the layer's own. One that is not stays the same for all layers."""
    by_identity = {id(tensor): at for at, tensor in enumerate(own)}
    by_storage = collections.defaultdict(list)
    for at, tensor in enumerate(own):
        by_storage[storage_of(tensor)].append(at)

    def find(tensor: Tensor) -> int | Tensor:
        sharing = by_storage[storage_of(tensor)]
        if not sharing:
            return tensor
        # `weight.data` is another tensor, made without an operator.
        same = [at for at in sharing if _layout(own[at]) == _layout(tensor)]
        if len(same) != 1:
            raise RuntimeError("some of its tensors share memory")
        return by_identity.get(id(tensor), same[0])

    return [find(tensor) for tensor in used]


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


@contextlib.contextmanager
def _keeping_attributes(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Undoes and refuses a new tensor in an attribute, which the other layers would not get."""
    tables: list[dict[str, Any]] = [
        table for each in modules for table in (vars(each), each._buffers, each._parameters)
    ]
    copies = [dict(table) for table in tables]
    try:
        yield
    finally:
        changed = [
            (table, copy, name)
            for table, copy in zip(tables, copies, strict=True)
            for name, value in table.items()
            if value is not copy.get(name) and _tensors_in(value)
        ]
        for table, copy, name in changed:
            if name in copy:
                table[name] = copy[name]
            else:
                del table[name]
    if changed:
        raise RuntimeError(f"it assigns a tensor to its attribute {changed[0][2]!r}")


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, body: Body, inputs: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        streams = core.draw_streams(inputs[0].device, body.forward.stream_count)
        results = body.forward.call(inputs, streams)
        outputs = results[: len(body.outputs)]
        values = inputs + results[len(outputs) :]
        saved = [values[at] for at in body.saved]
        ctx.replay = body, streams, [tensor.stride() for tensor in saved]  # type: ignore[attr-defined]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        flags = zip(outputs, body.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, flag in flags if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        refuse_second_order("scan_layers", "is_layer_pure")
        saved: Sequence[Tensor] = ctx.saved_tensors
        if ctx.replay is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        body, streams, layouts = ctx.replay
        if is_last_backward():
            ctx.replay = None
        present, has_zero = without_zeros(given)
        gradient = body.gradient(tuple(each is not None for each in present))
        inputs = [resolved(each) for each in present if each is not None] + list(saved)
        inputs = list(map(with_strides, inputs, gradient.given_strides + layouts))
        found = iter(gradient.capture.call(inputs + gradient.constants, streams))
        results = [next(found) if flag else None for flag in gradient.is_produced]
        for at, leaf in enumerate(body.inputs + body.tracked if has_zero else ()):
            if results[at] is None:
                results[at] = torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
        return None, None, *results
