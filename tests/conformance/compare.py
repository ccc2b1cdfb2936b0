"""Moves a sample to the device as it lies in memory, and compares the two results."""

import contextlib
import contextvars
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}

_error_bound = contextvars.ContextVar("error_bound", default=None)


@contextlib.contextmanager
def bounded_by(error_bound):
    """Within it, this share of a result's largest element takes the place of eager's error."""
    token = _error_bound.set(error_bound)
    try:
        yield
    finally:
        _error_bound.reset(token)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def replicate(tree, device):
    """A copy on `device` with the same strides, offsets, lazy bits and shared storages."""
    storages, tensors = {}, {}

    def copy_tensor(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            raw = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage._cdata] = raw.to(device, copy=True).untyped_storage()
        copy = torch.empty(0, dtype=tensor.dtype, device=device)
        copy.set_(storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(copy, tensor.is_conj())
        torch._C._set_neg(copy, tensor.is_neg())
        return copy.requires_grad_(tensor.requires_grad)

    def copy_leaf(leaf):
        if isinstance(leaf, torch.Tensor):
            if leaf.is_meta:
                return leaf
            if id(leaf) not in tensors:
                tensors[id(leaf)] = copy_tensor(leaf)
            return tensors[id(leaf)]
        is_cpu = isinstance(leaf, str | torch.device) and str(leaf) == "cpu"
        return device if is_cpu else leaf

    return tree_map(copy_leaf, tree, is_leaf=lambda leaf: isinstance(leaf, torch.Size))


def widen(tree):
    def widen_leaf(leaf):
        if isinstance(leaf, torch.Tensor):
            wide = leaf.detach().to(WIDER.get(leaf.dtype, leaf.dtype), copy=True)
            return wide.requires_grad_(leaf.requires_grad)
        return WIDER.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf

    return tree_map(widen_leaf, tree, is_leaf=lambda leaf: isinstance(leaf, torch.Size))


class RandomDetector(TorchDispatchMode):
    """Notices draws from the CPU's generator, even where the caller restores it afterwards."""

    has_drawn = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
        before = torch.get_rng_state() if is_seeded else None
        result = operator(*args, **(kwargs or {}))
        self.has_drawn |= is_seeded and not before.equal(torch.get_rng_state())
        return result


def draws_random_numbers(function, inputs):
    with RandomDetector() as detector:
        function(*replicate(inputs, "cpu"))
    return detector.has_drawn


def significant_strides(tensor):
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return None
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same_metadata(actual, expected):
    for mine, eagers in zip(tensors_in(actual), tensors_in(expected), strict=True):
        found = (mine.dtype, mine.shape, significant_strides(mine))
        wanted = (eagers.dtype, eagers.shape, significant_strides(eagers))
        assert found == wanted, f"dtype, sizes and strides are {found}, and eager's {wanted}"


def assert_no_worse(actual, expected, exact):
    """Close to the float64 result, or no further from it than twice eager's worst element, or
    than the bound that is in force."""
    bound = _error_bound.get()
    if not isinstance(expected, torch.Tensor) or not (bound or expected.dtype in WIDER):
        torch.testing.assert_close(actual, expected, equal_nan=True)
        return
    allowed = bound * exact if bound else 2 * (expected.to(exact.dtype) - exact)
    rtol, atol = torch.testing._comparison.default_tolerances(expected)
    atol = max(atol, allowed.abs().nan_to_num(0, 0, 0).max().item()) if exact.numel() else atol
    agrees = torch.isclose(actual, expected, rtol=0, atol=0, equal_nan=True)
    rounded = torch.where(agrees, expected, exact.to(expected.dtype))
    torch.testing.assert_close(actual, rounded, rtol=rtol, atol=atol, equal_nan=True)


def compare(function, inputs, device, *, values=True):
    """False if eager refuses the call. The device has its own random stream, so for a function
    that draws from it only the metadata is compared."""
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = function(*replicate(inputs, "cpu"))
        except Exception:
            return False
        actual = function(*replicate(inputs, device))
        assert_same_metadata(actual, expected)
        actual = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), actual)
        expected = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), expected)
        if values:
            _compare_values(tree_leaves(actual), tree_leaves(expected), function, inputs)
    return True


def _compare_values(actual, expected, function, inputs):
    for position, (mine, eagers) in enumerate(zip(actual, expected, strict=True)):
        try:
            torch.testing.assert_close(mine, eagers, equal_nan=True)
        except AssertionError:
            if draws_random_numbers(function, inputs):
                return
            exact = tree_leaves(function(*widen(inputs)))[position]
            assert_no_worse(mine, eagers, exact.detach() if torch.is_tensor(exact) else exact)
