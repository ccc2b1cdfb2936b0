"""Finds and replaces values inside containers and objects."""

import copy
import enum
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import torch_kiln
from torch_kiln.xla._refusals import NO_SPMD, refuse

_OPAQUE = (Tensor, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


class DataWrapper:
    """The base of a batch that lists its own tensors."""

    def get_tensors(self) -> Sequence[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define get_tensors")

    def from_tensors(self, tensors: list[Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define from_tensors")


def _parts(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What `value` holds directly, and a function that makes its like from other parts."""

    def with_items(parts: list[Any]) -> Any:
        result = copy.copy(value)
        for key, part in zip(value, parts, strict=True):
            result[key] = part
        return result

    def with_attributes(parts: list[Any]) -> Any:
        result = copy.copy(value)
        vars(result).update(zip(vars(value), parts, strict=True))
        return result

    if isinstance(value, DataWrapper):
        return list(value.get_tensors()), value.from_tensors
    # A copy keeps attributes, such as the versions in a state_dict.
    if isinstance(value, dict):
        return list(value.values()), with_items
    parts, spec = pytree.tree_flatten(value, is_leaf=lambda each: each is not value)
    if not spec.is_leaf():
        return parts, spec.unflatten
    if isinstance(value, list | tuple | set | frozenset):
        return list(value), type(value)
    if hasattr(value, "__dict__") and not isinstance(value, _OPAQUE):
        return list(vars(value).values()), with_attributes
    return [], lambda parts: value


def for_each_instance_rewrite(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]
) -> Any:
    """Copies only what holds a selected value. One that occurs twice is replaced once."""
    # Each entry holds its original, so that no other object can get that id.
    seen: dict[int, tuple[Any, Any]] = {}

    def rewrite(old: Any) -> Any:
        if id(old) not in seen:
            seen[id(old)] = (old, old)
            seen[id(old)] = (old, fn(old) if select_fn(old) else rebuild(old))
        return seen[id(old)][1]

    def rebuild(old: Any) -> Any:
        parts, make = _parts(old)
        new = [rewrite(part) for part in parts]
        return old if all(a is b for a, b in zip(parts, new, strict=True)) else make(new)

    try:
        return rewrite(value)
    finally:
        # The two functions form a cycle, which would keep the tensors until a collection.
        seen.clear()


def for_each_instance(
    value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]
) -> None:
    def visit(each: Any) -> Any:
        fn(each)
        return each

    for_each_instance_rewrite(value, select_fn, visit)


class ToXlaTensorArena:
    """Replaces all selected values through one call of `convert_fn`."""

    def __init__(
        self, convert_fn: Callable[[list[Any]], Sequence[Any]], select_fn: Callable[[Any], bool]
    ) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        found: list[Any] = []
        for_each_instance(inputs, self._select, found.append)
        converted = iter(self._convert(found) if found else ())
        return for_each_instance_rewrite(inputs, self._select, lambda _: next(converted))


def is_xla_tensor(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.device.type == "kiln"


def to_cpu(data: Any, convert: bool = True) -> Any:
    return for_each_instance_rewrite(data, is_xla_tensor, Tensor.cpu) if convert else data


def to_device(data: Any, device: torch.device | str | None) -> Any:
    def moves_itself(each: object) -> bool:
        """As a tensor does, and a tokenizer's batch."""
        return callable(getattr(type(each), "to", None))

    return for_each_instance_rewrite(data, moves_itself, lambda each: each.to(device))


def refuse_sharding(input_sharding: object) -> None:
    if input_sharding is not None:
        refuse("input_sharding", NO_SPMD)


def send_cpu_data_to_device(
    datas: Any, device: torch.device | str | None, input_sharding: object = None
) -> Any:
    refuse_sharding(input_sharding)
    return to_device([datas] if isinstance(datas, Tensor) else datas, device or torch_kiln.device())
