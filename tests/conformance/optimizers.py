"""Each configuration in PyTorch's optimizer database, over several steps."""

import copy

import torch
from torch.testing._internal.common_optimizers import optim_db

import torch_kiln
from tests.conformance.case import Case, thin
from tests.conformance.compare import compare

STEPS = 5


def compare_configuration(info, options, dtype):
    # Maximizing the error itself has no solution, and LBFGS would overflow to inf and NaN.
    sign = -1 if options.get("maximize") else 1

    def train(weights, target):
        parameters = [weight.requires_grad_() for weight in weights]
        optimizer = info.optim_cls(parameters, **copy.deepcopy(options))

        def closure():
            optimizer.zero_grad()
            loss = sign * (parameters[0] @ parameters[1] - target).square().mean()
            loss.backward()
            for parameter in parameters if info.only_supports_sparse_grads else ():
                parameter.grad = parameter.grad.to_sparse()
            return loss

        for _ in range(STEPS):
            optimizer.step(closure)
        return parameters

    torch.manual_seed(0)
    weights = [torch.randn(shape, dtype=dtype) for shape in ((5, 19), (19, 3))]
    return compare(train, (weights, torch.randn(5, 3, dtype=dtype)), torch_kiln.device())


def steps(info, dtype, limit):
    forms = [{}, *({name: True} for name in info.supported_impls if name != "differentiable")]
    configurations = [
        each.kwargs | form for each in info.optim_inputs_func("cpu") for form in forms
    ]
    return sum(compare_configuration(info, each, dtype) for each in thin(configurations, limit))


def cases():
    for info in optim_db:
        for dtype in (torch.float32, torch.float64):
            yield Case("optimizers", info.name, info, steps, dtype)
