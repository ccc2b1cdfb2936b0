"""The checks for each entry of OpInfo. Each returns the number of samples that it compared."""

import itertools
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import torch_kiln
from tests.conformance.case import Case, thin
from tests.conformance.compare import compare, replicate, tensors_in
from tests.support import count
from torch_kiln._extension import core

LOWERED_DTYPES = (
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# OpInfo's names for lowered operators, where they are not ATen's with or without this prefix.
ATEN_NAMES = {
    "softmax": "_softmax",
    "log_softmax": "_log_softmax",
    "layer_norm": "native_layer_norm",
    "linalg.vector_norm": "linalg_vector_norm",
    "logsigmoid": "log_sigmoid_forward",
    "nll_loss": "nll_loss_forward",
    "batch_norm": "native_batch_norm",
    "__getitem__": "index",
}
# Other dtypes of these are ATen's.
MATMULS = {"addmm", "baddbmm", "bmm", "mm"}
# Lowered for ordinary windows only, which tests/test_handwritten_kernels.py covers.
PARTLY_LOWERED = {"max_pool2d_with_indices_backward"}


def aten_name(op):
    name = op.name.removeprefix("nn.functional.")
    return ATEN_NAMES.get(name, name)


def is_lowered(op):
    return aten_name(op) in core.lowered_operators() and "decimals" not in op.variant_test_name


def is_fused(op, dtype):
    is_covered = op.name not in MATMULS or dtype == torch.float32
    return is_lowered(op) and is_covered and op.name not in PARTLY_LOWERED


def samples(op, dtype, limit, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return thin(op.sample_inputs("cpu", dtype, **options), limit)


def compare_samples(op, function, found):
    return sum(
        compare(
            function,
            (sample.input, sample.args, sample.kwargs),
            torch_kiln.device(),
            values=op.name not in UNINITIALIZED,
        )
        for sample in found
    )


def call(op):
    def function(first, args, kwargs):
        # PyTorch wants these sections on the CPU, whatever the device.
        if op.name == "tensor_split":
            args = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        return op(first, *args, **kwargs)

    return function


def is_dense(tree):
    return all(tensor.layout == torch.strided for tensor in tensors_in(tree))


def forward(op, dtype, limit):
    return compare_samples(op, call(op), samples(op, dtype, limit))


def noncontiguous(op, dtype, limit):
    dense = [s for s in samples(op, dtype, limit) if is_dense((s.input, s.args))]
    return compare_samples(op, call(op), [sample.noncontiguous() for sample in dense])


def backward(op, dtype, limit):
    def gradients(first, args, kwargs):
        leaves = [tensor for tensor in tensors_in((first, args, kwargs)) if tensor.requires_grad]
        results = [x for x in tensors_in(call(op)(first, args, kwargs)) if x.requires_grad]
        ramps = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x) for x in results]
        return torch.autograd.grad(results, leaves, ramps, allow_unused=True)

    if not op.supports_autograd or dtype not in op.supported_backward_dtypes("cpu"):
        return 0
    return compare_samples(op, gradients, samples(op, dtype, limit, requires_grad=True))


def in_place(op, dtype, limit):
    def write(first, args, kwargs):
        return op.inplace_variant(first, *args, **kwargs), first

    if op.inplace_variant is None:
        return 0
    found = [sample for sample in samples(op, dtype, limit) if not sample.broadcasts_input]
    return compare_samples(op, write, found)


def out(op, dtype, limit):
    """Into a tensor that is empty, and into one of the right sizes that is not contiguous."""

    def spread(like):
        return like.new_zeros(*like.shape, 2)[..., 0]

    def write(first, args, kwargs):
        like = op(first, *args, **kwargs)
        makers = (lambda like: like.new_empty(0), spread)
        outs = [tree_map_only(torch.Tensor, make, like) for make in makers]
        for given in outs:
            op(first, *args, **kwargs, out=given if torch.is_tensor(given) else tuple(given))
        return outs

    return compare_samples(op, write, samples(op, dtype, limit)) if op.supports_out else 0


def autocast(op, dtype, limit):
    """Autocast chooses the dtypes that it chooses on the CPU."""

    def function(first, args, kwargs):
        device = "kiln" if any(not x.is_cpu for x in tensors_in((first, args))) else "cpu"
        with torch.autocast(device, torch.bfloat16):
            return [
                x.new_zeros(()) for x in tensors_in(call(op)(first, args, kwargs)) if is_dense(x)
            ]

    return compare_samples(op, function, samples(op, dtype, limit))


def errors(op, _dtype, _limit):
    """A call that eager refuses raises the same type of error, at the call or at the cut."""
    compared = 0
    for case in op.error_inputs("cpu") if op.error_inputs_func else ():
        inputs = (case.sample_input.input, case.sample_input.args, case.sample_input.kwargs)
        raised = [_error_of(call(op), inputs, device) for device in ("cpu", torch_kiln.device())]
        if raised[0] is not None:
            assert isinstance(raised[1], type(raised[0])), f"{raised[1]!r}, not {raised[0]!r}"
            compared += 1
    return compared


def _error_of(function, inputs, device):
    copies = replicate(inputs, device)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function(*copies)
            torch_kiln.sync(wait=True)
            del result
    except Exception as error:
        return error
    return None


def fused(op, dtype, limit):
    """The counters show that ATen ran no sample whose input has dimensions and elements."""
    compared = 0
    for sample in samples(op, dtype, limit):
        tensors = tensors_in((sample.input, sample.args, sample.kwargs))
        if any(x.numel() == 0 for x in tensors) or any(x.dim() == 0 for x in tensors[:1]):
            continue
        names = [f"{prefix}::{aten_name(op)}" for prefix in ("unfused", "aten")]
        before = [count(name) for name in names]
        compared += compare_samples(op, call(op), [sample])
        assert [count(name) for name in names] == before, f"ATen ran {sample.summary()}"
    return compared


CHECKS = (forward, backward, in_place, out, noncontiguous, autocast, errors, fused)


def cases():
    """Every operator in float32, and the lowered ones in every dtype that kernels take."""
    for op, check in itertools.product(op_db, CHECKS):
        dtypes = (
            LOWERED_DTYPES
            if is_lowered(op) and check not in (autocast, errors)
            else LOWERED_DTYPES[:1]
        )
        for dtype in dtypes:
            if dtype in op.supported_dtypes("cpu") and (check is not fused or is_fused(op, dtype)):
                yield Case("OpInfo", op.full_name, op, check, dtype)
