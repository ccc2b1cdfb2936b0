"""Lets containers into and out of `checkpoint`, `cond` and PyTorch's other higher-order operators.

Dynamo traces their bodies by rules of their own, which know only tuples, lists and dicts. Each
patch here acts on containers alone, and is applied when the program imports Dynamo.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from torch_kiln._torch_versions import copy_mutation_kinds
from torch_kiln.containers._tree import Tree

_Call = Callable[..., Any]


def teach_dynamo() -> None:
    wrapt.register_post_import_hook(_patch, "torch._dynamo")


def _patch(dynamo: ModuleType) -> None:
    for module, name, patch in (
        ("variables.torch_function", "dispatch_torch_function", _skip_torch_function),
        ("variables.higher_order_ops", "find_mismatched_vars", _accept_as_tensors),
        ("side_effects", "SideEffects.track_runahead_tensor_and_symvar_side_effects", _keep_new),
    ):
        wrapt.wrap_function_wrapper(f"{dynamo.__name__}.{module}", name, patch)


def _is_container(variable: Any) -> bool:
    from torch._dynamo.variables import UserDefinedObjectVariable

    return isinstance(variable, UserDefinedObjectVariable) and isinstance(variable.value, Tree)


def _skip_torch_function(original: _Call, _: None, args: Any, kwargs: Any) -> Any:
    """A container has `__torch_function__`, but is only an argument to these operators."""
    from torch._dynamo.utils import has_torch_function
    from torch._dynamo.variables.higher_order_ops import TorchHigherOrderOperatorVariable
    from torch._dynamo.variables.torch_function import _get_all_args

    tracer, function, arguments, options = args
    if (
        isinstance(function, TorchHigherOrderOperatorVariable)
        and not tracer.symbolic_torch_function_state.in_torch_function_mode()
        and all(map(_is_container, filter(has_torch_function, _get_all_args(arguments, options))))
    ):
        return function._call_function(tracer, arguments, options)
    return original(*args, **kwargs)


def _accept_as_tensors(original: _Call, _: None, args: Any, kwargs: Any) -> Any:
    return {each for each in original(*args, **kwargs) if not _is_container(each)}


def _keep_new(original: _Call, outer: Any, args: Any, kwargs: Any) -> None:
    """Dynamo forgets the attributes that a body has set before it flattens the body's result."""
    original(*args, **kwargs)
    (inner,) = args
    for variable, attributes in inner.store_attr_mutations.items():
        is_new = variable.source is None and variable not in outer.store_attr_mutations
        if is_new and _is_container(variable):
            outer.store_attr_mutations[variable] = attributes
            copy_mutation_kinds(inner, outer, variable)
            # How `scan` finds the tensors in a result.
            variable.as_proxy = _proxies_of(attributes["_data"])


def _proxies_of(data: Any) -> Callable[[], list[Any]]:
    return lambda: [child.as_proxy() for child in data.items.values()]
