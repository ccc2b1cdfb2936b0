"""Each entry of ModuleInfo, forward and backward, in training and in evaluation."""

import copy
import warnings

import torch
from torch.testing._internal.common_modules import module_db

import torch_kiln
from tests.conformance.case import Case, thin
from tests.conformance.compare import compare, tensors_in


def compare_sample(info, sample, dtype, trains):
    made = sample.constructor_input
    prototype = info.module_cls(*made.args, **made.kwargs).to(dtype).train(trains)
    inputs = (torch.zeros((), dtype=dtype), sample.forward_input.args, sample.forward_input.kwargs)

    def function(like, args, kwargs):
        torch.manual_seed(0)
        module = copy.deepcopy(prototype)
        # A lazy module draws its weights in its first call.
        if info.is_lazy:
            module(*inputs[1], **inputs[2])
        module.to(like)
        with torch.set_grad_enabled(trains):
            results = tensors_in(module(*args, **kwargs))
        leaves = [x for x in (*module.parameters(), *tensors_in((args, kwargs))) if x.requires_grad]
        outputs = [x for x in results if x.requires_grad]
        ramps = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x) for x in outputs]
        gradients = (
            torch.autograd.grad(outputs, leaves, ramps, allow_unused=True) if outputs else ()
        )
        return results, gradients, list(module.buffers())

    return compare(function, inputs, torch_kiln.device())


def compare_samples(info, dtype, limit, trains):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=trains, training=trains)
        usable = (sample for sample in samples if sample.forward_input is not None)
        return sum(compare_sample(info, sample, dtype, trains) for sample in thin(usable, limit))


def training(info, dtype, limit):
    return compare_samples(info, dtype, limit, True)


def evaluation(info, dtype, limit):
    return compare_samples(info, dtype, limit, False)


def cases():
    for info in module_db:
        for check in (training, evaluation):
            for dtype in (torch.float32, torch.float64):
                yield Case("ModuleInfo", info.name, info, check, dtype)
