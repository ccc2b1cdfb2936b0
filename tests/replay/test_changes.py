"""What users do to a model between two calls. The next call sees it."""

import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune

from tests.replay.twins import WARM_UP, Pair, Twins, batch, pure, replays
from tests.support import assert_same, count, on

pytestmark = pytest.mark.filterwarnings("ignore::torch_kiln.ReplayWarning")


def with_statistics():
    return nn.Sequential(
        nn.Linear(4, 4, bias=False),
        nn.BatchNorm1d(4),
        nn.LeakyReLU(),
        nn.Linear(4, 4),
        nn.Linear(4, 3),
    )


def twins_with_statistics():
    return Twins(lambda each: optim.SGD(each, 0.1, momentum=0.9), with_statistics()).warm_up()


def random_like(tensor):
    return torch.randn(tensor.shape).to(tensor.device)


def assign_data(it):
    it.model[0].weight.data = random_like(it.model[0].weight)


def assign_a_slice(it):
    it.model[0].weight.data = torch.randn(9, 4).to(it.device)[3:7]


def assign_a_transpose(it):
    it.model[0].weight.data = random_like(it.model[0].weight).T


def share_data(it):
    it.model[0].weight.data = it.model[3].weight.data


def tie(it):
    it.model[0].weight = it.model[3].weight


def assign_a_buffer(it):
    it.model[1].running_mean = random_like(it.model[1].running_mean)


def assign_a_gradient(it):
    it.model[0].weight.grad = random_like(it.model[0].weight)


def replace_a_layer(it):
    it.model[4] = nn.Linear(4, 3).to(it.device)
    it.optimizer.add_param_group({"params": it.model[4].parameters(), "lr": 0.01})


def swap_layers(it):
    it.model[1], it.model[2] = it.model[2], it.model[1]


def replace_the_model(it):
    it.model = with_statistics().to(it.device)
    it.optimizer = optim.SGD(it.model.parameters(), 0.1, momentum=0.9)


def flatten_the_weights(it):
    flat = nn.utils.parameters_to_vector(it.model.parameters()).detach() * 0.5
    nn.utils.vector_to_parameters(flat, it.model.parameters())


def load_other_weights(it, **options):
    it.model.load_state_dict(on(it.device, with_statistics().state_dict()), **options)


def halve_the_accumulated_gradient(parameter):
    parameter.grad.mul_(0.5)


# The recording still holds after these.
OF_VALUES = {
    "load": load_other_weights,
    "data": assign_data,
    "data in a slice": assign_a_slice,
    "data in place": lambda it: it.model[0].weight.data.mul_(0.5),
    "flat": flatten_the_weights,
    "buffer": assign_a_buffer,
    "gradient": assign_a_gradient,
    "statistics": lambda it: it.model[1].reset_running_stats(),
    "there and back": lambda it: it.model.cpu().to(it.device),
}
OF_STRUCTURE = {
    "eval": lambda it: it.model.eval(),
    "eval of one layer": lambda it: it.model[1].eval(),
    "freeze": lambda it: it.model[0].weight.requires_grad_(False),
    "no gradients": lambda it: it.optimizer.zero_grad(),
    "optimizer": lambda it: it.optimizer.load_state_dict(copy.deepcopy(it.optimizer.state_dict())),
    "no momentum": lambda it: it.optimizer.state.clear(),
    "load and assign": lambda it: load_other_weights(it, assign=True),
    "transposed data": assign_a_transpose,
    "shared data": share_data,
    "tie": tie,
    "no bias": lambda it: setattr(it.model[3], "bias", None),
    "slope": lambda it: setattr(it.model[2], "negative_slope", 0.5),
    "activation": lambda it: it.model.__setitem__(2, nn.Tanh()),
    "class": lambda it: setattr(it.model[2], "__class__", nn.Tanh),
    "forward": lambda it: setattr(it.model[2], "forward", torch.sin),
    "layer": replace_a_layer,
    "more layers": lambda it: it.model.append(nn.Tanh()),
    "order": swap_layers,
    "model": replace_the_model,
    "other optimizer": lambda it: setattr(it, "optimizer", optim.Adagrad(it.model.parameters())),
    "forward hook": lambda it: it.model[0].register_forward_hook(lambda _, __, y: y.sin()),
    "pre-hook": lambda it: it.model[3].register_forward_pre_hook(lambda _, x: x[0] * 2),
    "backward hook": lambda it: it.model[3].register_full_backward_hook(lambda _, x, __: (-x[0],)),
    "tensor hook": lambda it: it.model[0].weight.register_hook(torch.neg),
    "accumulation hook": lambda it: it.model[0].weight.register_post_accumulate_grad_hook(
        halve_the_accumulated_gradient
    ),
    "weight norm": lambda it: parametrizations.weight_norm(it.model[3]),
    "prune": lambda it: prune.l1_unstructured(it.model[3], "weight", 0.5),
}


@pytest.mark.parametrize("name", OF_VALUES)
def test_new_values_need_no_new_recording(name):
    twins = twins_with_statistics()
    twins.change(OF_VALUES[name])
    with replays(2):
        twins.run(2)
    twins.check_state()


@pytest.mark.parametrize("name", OF_STRUCTURE)
def test_another_structure_is_recorded_again(name):
    twins = twins_with_statistics()
    twins.change(OF_STRUCTURE[name])
    twins.settle()
    twins.check_state()


def test_a_cumulative_average_reads_its_count():
    twins = twins_with_statistics()
    twins.change(lambda it: setattr(it.model[1], "momentum", None))
    twins.run(6)
    twins.check_state()


def test_a_checkpoint_rewinds_the_counts_of_steps():
    twins = Twins().warm_up()
    files = {each: io.BytesIO() for each in twins.both}
    for each, file in files.items():
        torch.save((each.model.state_dict(), each.optimizer.state_dict()), file)
    twins.run(3)
    for each, file in files.items():
        file.seek(0)
        weights, moments = torch.load(file)
        each.model.load_state_dict(weights)
        each.optimizer.load_state_dict(moments)
    twins.settle()
    twins.check_state()
    assert [each["step"].item() for each in twins.mine.optimizer.state.values()] == [11, 11]


def test_a_thawed_parameter_has_a_count_of_its_own():
    twins = Twins(lambda each: optim.Adam(each, 0.1))
    for is_trained in (False, True, False, True):
        for each in twins.both:
            each.model[0].requires_grad_(is_trained)
        twins.settle()
    twins.check_state()


def test_training_and_evaluation_alternate():
    twins = twins_with_statistics()
    evaluate = Pair(twins.theirs.model, twins.mine.model, lambda: batch()[:1], rtol=1e-4, atol=1e-5)

    def epoch():
        twins.change(lambda it: it.model.train())
        twins.run(2)
        twins.change(lambda it: it.model.eval())
        with torch.no_grad():
            evaluate.run(2)

    epoch()
    epoch()
    with replays(4):
        epoch()
    twins.check_state()


@pytest.mark.parametrize("kind", ["module", "tensor", "global"])
def test_a_hook_comes_and_goes(kind):
    twins = Twins().warm_up()
    if kind == "global":
        handles = [register_module_forward_hook(lambda _, __, y: y * 2)]
    elif kind == "tensor":
        handles = [each.model[0].weight.register_hook(torch.neg) for each in twins.both]
    else:
        handles = [each.model.register_forward_hook(lambda _, __, y: -y) for each in twins.both]
    try:
        twins.settle()
    finally:
        for handle in handles:
            handle.remove()
    twins.settle()
    twins.check_state()


def test_a_hook_on_a_weights_accumulator():
    twins = Twins().warm_up()
    edges = [torch.autograd.graph.get_gradient_edge(each.model[0].weight) for each in twins.both]
    for edge in edges:
        edge.node.register_prehook(lambda gradients: (-gradients[0],))
    twins.run(3)
    twins.check_state()


def test_the_class_of_an_argument_changes_its_attribute(device):
    class Scaled(torch.Tensor):
        factor = 2

        def scaled(self):
            return self.as_subclass(torch.Tensor) * self.factor

    function = pure(lambda x: x.scaled())
    with replays(2):
        for Scaled.factor in [2] * (WARM_UP + 2) + [3]:
            assert function(torch.ones(1).to(device).as_subclass(Scaled)).item() == Scaled.factor


def test_the_model_changes_its_dtype():
    twins = Twins(lambda each: optim.SGD(each, 0.1)).warm_up()
    twins.change(lambda it: it.model.double())
    twins.inputs = lambda: (batch()[0].double(), batch()[1])
    twins.settle()
    twins.check_state()


def test_a_hidden_tensor_is_replaced_while_the_old_one_lives(device):
    class Layer(nn.Module):
        def forward(self, x):
            return sum(x * getattr(self, f"table_{index}") for index in range(2))

    layer, tables = Layer(), on(device, [torch.full((2,), value) for value in (1.0, 2.0, 4.0)])
    layer.table_0, layer.table_1 = tables[:2]
    function, x = pure(layer), torch.ones(2).to(device)
    assert [function(x).tolist() for _ in range(5)] == [[3, 3]] * 5
    layer.table_1 = tables[2]
    assert function(x).tolist() == [5, 5]
    assert count("ReplayedCall") >= 2


def test_the_default_dtype_changes():
    pair = Pair(lambda x: torch.ones(5, device=x.device) + x.long() / 3).warm_up()
    torch.set_default_dtype(torch.float64)
    try:
        pair.settle()
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_default_device_changes(device):
    function, x = pure(lambda x: (x + 1, torch.ones(2) + 1)), torch.ones(2).to(device)
    with device, replays(2):
        for _ in range(5):
            function(x)
    with torch.device("cpu"):
        assert function(x)[1].is_cpu


def test_a_mode_sees_every_call(device):
    class Doubling(torch.overrides.TorchFunctionMode):
        factor = 2

        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * self.factor if function is torch.neg else result

    function, x = pure(lambda x: torch.neg(x)), torch.ones(2).to(device)
    for factor in (2, 3):
        with Doubling() as mode:
            mode.factor = factor
            results = [function(x) for _ in range(5)]
        assert_same(results, [torch.full((2,), -float(factor))] * 5)
