"""scan_layers against nn.Sequential in eager PyTorch."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_kiln
from tests.support import assert_identical, assert_same, count, on, peak_bytes
from torch_kiln import scan_layers

pytestmark = pytest.mark.filterwarnings("error:scan")
calls = []


@pytest.fixture(params=["cpu", "kiln"])
def place(request, device):
    calls.clear()
    return torch.device(request.param)


class Block(nn.Module):
    def __init__(self, scale=1.0, width=4, activation=torch.tanh):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        self.scale, self.activation = scale, activation

    def forward(self, x):
        calls.append(None)
        return x + self.activation(self.norm(self.linear(x) * x)) * self.scale


def train(run, layers, x):
    for _ in range(2):
        output = run(layers, x)
        sum(each.sin().sum() for each in tree_leaves(output) if torch.is_tensor(each)).backward()
    gradients = [
        each.grad for each in (*layers.parameters(), *tree_leaves(x)) if torch.is_tensor(each)
    ]
    return output, gradients, dict(layers.state_dict())


def compare(layers, x, place, pure=True, **tolerances):
    layers = nn.Sequential(*layers)
    expected = train(nn.Sequential.__call__, copy.deepcopy(layers), on("cpu", x))
    calls.clear()
    run = lambda layers, x: scan_layers(layers, x, is_layer_pure=pure)  # noqa: E731
    assert_same(train(run, layers.to(place), on(place, x)), expected, **tolerances or LOOSE)


LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def batch():
    return torch.randn(6, 4, requires_grad=True)


@pytest.mark.parametrize("pure", [False, True])
def test_equal_layers(place, pure):
    compare([Block() for _ in range(5)], batch(), place, pure)
    assert len(calls) == (2 if pure else 10)


def frozen(layer):
    return layer.requires_grad_(False)


def scaled_by(factor):
    return Block(activation=lambda x: x * factor)


@pytest.mark.parametrize(
    "other",
    [
        lambda: Block(scale=0.5),
        lambda: Block(activation=torch.sigmoid),
        lambda: Block().eval(),
        lambda: frozen(Block()),
        lambda: scaled_by(0.25),
    ],
)
def test_layers_whose_settings_differ(place, other):
    # Eight batch norms of six rows magnify float32's rounding, eager's too.
    layers = [make().double() for _ in range(4) for make in (Block, other)]
    compare(layers, batch().detach().double().requires_grad_(), place, rtol=1e-9, atol=1e-9)
    assert len(calls) == 4


def test_closures_that_differ(place):
    compare([scaled_by(factor) for factor in (0.1, 0.2, 0.1, 0.2)], batch(), place)
    assert len(calls) == 4


def test_other_kinds_of_layer_and_an_input_without_a_gradient(place):
    layers = [nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4), nn.Identity(), nn.Flatten()]
    compare([*layers, *copy.deepcopy(layers), Block(), Block()], torch.randn(6, 4), place)


def test_no_layers():
    x = batch()
    assert scan_layers([], x, is_layer_pure=True) is x
    with pytest.raises(TypeError, match="layer 1 is a str"):
        scan_layers([Block(), "x"], x)


def test_shared_layers_and_tied_weights(place):
    layers = [Block() for _ in range(4)]
    layers[1].linear.weight = layers[0].linear.weight
    layers[2].norm.weight = layers[2].linear.bias
    compare([*layers, layers[0]], batch(), place)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.randn(4)), nn.Parameter(torch.ones(1))
        self.first, self.second = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(1, 4))

    def forward(self, state):
        x = state["x"] * self.weight + self.weight.data + (self.first + self.second.view(4))
        x = x.masked_fill(state["mask"], state["fill"])
        return state | {"x": x, "unread": (x * 0).sqrt().detach() + x.mean()}


def test_pytrees_and_unused_weights(place):
    state = {"x": batch(), "mask": torch.rand(6, 4) > 0.7, "fill": 0.5, "unread": None}
    compare([Masked() for _ in range(4)], state, place)


def test_transformer_layers(place):
    layers = [nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True) for _ in range(3)]
    compare(layers, torch.randn(2, 5, 16, requires_grad=True), place)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) + x


def test_dropout_checkpoints_and_autocast_equal_sequential_on_the_device(device):
    layers = nn.Sequential(*(Checkpointed() for _ in range(3))).to(device)

    def run(function):
        torch.manual_seed(3)
        with torch.autocast("kiln", torch.bfloat16, cache_enabled=False):
            return on("cpu", train(function, copy.deepcopy(layers), on(device, batch())))

    with torch.autograd.set_multithreading_enabled(False):
        actual = run(lambda layers, x: scan_layers(layers, x, is_layer_pure=True))
    assert_same(actual, run(nn.Sequential.__call__), rtol=0.02, atol=0.02)


class Rebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total = self.total + x.detach().sum()
        return x * 2


def test_a_layer_that_cannot_be_captured_runs_by_itself(place):
    with pytest.warns(UserWarning, match="each Rebinding ran by itself.*'total'"):
        compare([Rebinding(), Block(), Rebinding(), Block()], batch(), place)


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factors", torch.randn(2))

    def forward(self, x):
        return x * self.factors.tolist()[0]


def test_values_that_the_host_reads_are_each_layers_own(place):
    with pytest.warns(UserWarning, match="tolist"):
        compare([Listing(), Listing()], batch(), place)


def test_every_layers_own_hook_runs(place):
    layers, seen = [Block().to(place) for _ in range(3)], []
    for layer in layers:
        layer.register_forward_hook(lambda module, args, output: seen.append(output))
    output = scan_layers(layers, batch().to(place), is_layer_pure=True)
    assert len(seen) == 3
    assert_identical(seen[-1], output.cpu())


def test_writing_to_an_output_that_was_saved_raises(place):
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(place) for _ in range(2)]
    output = scan_layers(layers, batch().to(place), is_layer_pure=True).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("pure", [False, True])
def test_no_weight_is_copied_and_nothing_is_left_behind(device, pure):
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to(device)
    x = torch.ones(2, 256, device=device)
    gc.collect()
    gc.disable()
    try:
        assert peak_bytes(lambda: scan_layers(layers, x, is_layer_pure=pure).cpu()) < 256 * 256
        before = torch.accelerator.memory_allocated()
        loss = scan_layers(layers, x, is_layer_pure=pure).sum()
        loss.backward()
        torch_kiln.sync()
        layers.zero_grad()
        assert torch.accelerator.memory_allocated() - before < 256
    finally:
        gc.enable()


@pytest.mark.parametrize("pure", [False, True])
def test_every_step_is_the_same_graph_under_any_collector_timing(device, pure):
    layers = nn.Sequential(*(Block() for _ in range(4))).to(device)
    optimizer = torch.optim.SGD(layers.parameters(), 0.01)
    x = batch().detach().to(device)
    thresholds = gc.get_threshold()

    def step(threshold):
        gc.set_threshold(threshold)
        scan_layers(layers, x, is_layer_pure=pure).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    try:
        step(700)
        torch_kiln.metrics.clear_all()
        for threshold in (0, 1, 0, 50, 700):
            step(threshold)
    finally:
        gc.set_threshold(*thresholds)
    assert (count("ExecuteComputation"), count("UncachedCompile"), count("PlanBuild")) == (5, 0, 0)
