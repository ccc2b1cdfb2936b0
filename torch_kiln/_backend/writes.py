"""Finds the mutations in a graph whose meaning AOTAutograd would change.

Functionalization turns each write into a new value, and rebuilds views and inputs from that
afterwards. This goes wrong for aliasing that it does not model, so such a graph runs unchanged.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_kiln._extension import core
from torch_kiln._tracing import storage_of

aten = torch.ops.aten
_ADDRESSING = (aten.as_strided, aten.as_strided_, aten.set_)


class UnsafeWriteError(Exception):
    pass


def written_arguments(module: fx.GraphModule, args: Sequence[Any]) -> list[int]:
    """Their positions. Raises `UnsafeWriteError` if the graph must not be functionalized."""
    nodes = _nodes_in(module)
    examples = _examples_of(nodes)
    if not _may_be_written(examples):
        return []
    watcher = _Watcher(
        has_fixed_sizes=not any(map(has_free_symbols, examples)),
        uses_strides=any(re.search("as_strided|^set_$", str(node.target)) for node in nodes),
    )
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    placeholders = module.graph.find_nodes(op="placeholder")
    fakes = [_fake(mode, arg, node) for arg, node in zip(args, placeholders, strict=True)]
    # Dynamo keeps some tensors in the graph, such as an optimizer's state.
    attributes: dict[str, Tensor] = {
        name: mode.from_tensor(tensor)
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(remove_duplicate=False)
    }
    inputs: list[Any] = [*fakes, *attributes.values()]
    layouts = list(map(_layout, inputs))

    def run() -> object:
        with _reparametrize_module(module, attributes), mode, watcher:
            return module.forward(*fakes)

    try:
        results = _on_another_thread(run, {x.device.type for x in inputs if isinstance(x, Tensor)})
    except UnsafeWriteError:
        raise
    except Exception as error:
        raise UnsafeWriteError(f"its writes could not be followed: {error}") from error

    if list(map(_layout, inputs)) != layouts:
        raise UnsafeWriteError("it changes the sizes or strides of an argument")
    written = [at for at, fake in enumerate(inputs) if watcher.has_written(fake)]
    for at in written:
        if any(_shares_memory(inputs[at], other) for other in (*inputs[:at], *inputs[at + 1 :])):
            raise UnsafeWriteError("it writes an argument that shares memory with another")
        views = (each for each in pytree.tree_leaves(results) if each is not inputs[at])
        if any(_shares_memory(inputs[at], view) for view in views):
            raise UnsafeWriteError("it writes an argument, and returns a view of it")
    return [at for at in written if at < len(args)]


def _nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def _examples_of(nodes: list[fx.Node]) -> list[Tensor]:
    return _tensors_in([node.meta.get("example_value") for node in nodes])


def _may_be_written(examples: list[Tensor]) -> bool:
    """Dynamo has run the graph on them, so their versions show which it writes."""
    return any(each.is_inference() or each._version > 0 for each in examples)


def _fake(mode: FakeTensorMode, arg: object, placeholder: fx.Node) -> object:
    if not isinstance(arg, Tensor):
        return arg
    # Dynamo passes a float that may change as a tensor, and operators check its value.
    is_float = getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
    if is_float:
        return mode.fake_tensor_converter.from_real_tensor(mode, arg, make_constant=True)
    return mode.from_tensor(arg)


def _on_another_thread(function: Callable[[], object], devices: set[str]) -> object:
    """A graph that raises between entering and leaving a context, such as autocast, leaves its
    thread inside that context."""
    contexts: list[contextlib.AbstractContextManager[object]] = [
        torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False)
        for kind in devices.union(("cpu", "kiln")[: 1 + hasattr(torch, "kiln")])
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    ]
    if not torch.is_grad_enabled():
        contexts.append(torch.no_grad())

    def run() -> object:
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _tensors_in(tree: object) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _layout(value: object) -> object:
    return [(each.shape, each.stride(), each.storage_offset()) for each in _tensors_in(value)]


def _shares_memory(tensor: Tensor, other: object) -> bool:
    return any(storage_of(each) == storage_of(tensor) for each in _tensors_in(other))


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, has_fixed_sizes: bool, uses_strides: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # PyTorch's own operators call `as_strided` too, but only on what they have made.
        self._uses_strides = uses_strides
        self._has_fixed_sizes = has_fixed_sizes
        # These keep their tensors alive, so that no storage's id is reused.
        self._written: dict[int, Tensor] = {}
        self._addressed: dict[int, Tensor] = {}

    def has_written(self, value: object) -> bool:
        return any(storage_of(each) in self._written for each in _tensors_in(value))

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload | torch._ops.HigherOrderOperator,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            # This mode does not see the operators of its subgraphs.
            for body in (each for each in args if isinstance(each, fx.GraphModule)):
                if _may_be_written(_examples_of(body.graph.find_nodes(op="placeholder"))):
                    raise UnsafeWriteError(f"{func} may write its operands")
            return func(*args, **kwargs)
        if self._uses_strides and func.overloadpacket in _ADDRESSING:
            self._addressed |= {storage_of(each): each for each in _tensors_in(args)}
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            self._note_writes(func, args, kwargs)
        if not self._written.keys().isdisjoint(self._addressed):
            raise UnsafeWriteError("it writes memory that it also addresses by strides")
        return func(*args, **kwargs)

    def _note_writes(
        self, func: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        parameters = func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = _tensors_in([given.get(each.name) for each in parameters if each.is_write])
        read = _tensors_in([given.get(each.name) for each in parameters if not each.is_write])
        by_storage: dict[int, list[Tensor]] = {}
        for tensor in read:
            by_storage.setdefault(storage_of(tensor), []).append(tensor)
        for tensor in written:
            # The fake mode would carry out such a write.
            if not is_fake(tensor):
                raise UnsafeWriteError(f"{func} writes a tensor that is not an input of the graph")
            if has_free_symbols(tensor) or not core.has_distinct_elements(tensor):
                raise UnsafeWriteError(f"{func} writes a view whose elements may overlap")
            others = by_storage.setdefault(storage_of(tensor), [])
            if not all(self._is_harmless(func, tensor, other) for other in others):
                raise UnsafeWriteError(f"{func} writes memory that it also reads")
            others.append(tensor)
            self._written[storage_of(tensor)] = tensor

    def _is_harmless(self, func: torch._ops.OpOverload, written: Tensor, other: Tensor) -> bool:
        if has_free_symbols(other):
            return False
        if _layout(written) == _layout(other):
            return torch.Tag.pointwise in func.tags or func.overloadpacket is aten.copy_
        # Views that are disjoint at these sizes may overlap at others.
        return self._has_fixed_sizes and core.same_or_disjoint(written, other)
