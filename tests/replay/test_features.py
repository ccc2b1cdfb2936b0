"""The rest of PyTorch and of Kiln, inside a replayed function and around it."""

import copy
import functools
import types

import pytest
import torch
from torch import func, nn, optim
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_kiln
from tests.replay.twins import (
    CLOSE,
    WARM_UP,
    Pair,
    Training,
    Twins,
    batch,
    mlp,
    pair_of,
    pure,
    replays,
    warned,
)
from tests.support import assert_identical, assert_same, count, fusion, on
from torch_kiln.containers import TanhNormal, TensorDataClass, TensorDict, TensorDistribution


def training_with(loss):
    return type("Custom", (Training,), {"loss": loss})


def second_derivatives(self, x, _):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return (curvature + slope).square().mean()


def checkpointed(self, x, y, **options):
    hidden = self.model[0](x)
    return functional.cross_entropy(checkpoint(self.model[1:], hidden, **options), y)


def scanned(self, x, _, **options):
    def turn(state, row):
        state = (state + self.model(row)).tanh()
        return state, state

    return torch_kiln.scan(turn, x.new_zeros(3), x, **options)[1].square().mean()


def with_jacobian(self, x, _):
    return func.vmap(func.jacrev(self.model))(x).square().mean()


def with_tangent(self, x, _):
    with forward_ad.dual_level():
        result = self.model(forward_ad.make_dual(x, torch.ones_like(x)))
        return forward_ad.unpack_dual(result).tangent.square().mean()


def with_inner_step(self, x, y):
    def loss(weights):
        return functional.cross_entropy(func.functional_call(self.model, weights, x), y)

    weights = dict(self.model.named_parameters())
    slopes = func.grad(loss)(weights)
    return loss({name: weights[name] - 0.1 * slopes[name] for name in weights})


def with_distribution(self, x, y):
    policy = torch.distributions.Categorical(logits=self.model(x))
    return -(policy.log_prob(y) + 0.01 * policy.entropy()).mean()


def with_saved_tensor_hooks(self, x, y):
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
        return Training.loss(self, x, y)


def with_a_sync(self, x, y):
    logits = self.model(x)
    torch_kiln.sync()
    return functional.cross_entropy(logits, y)


LOSSES = {
    "create_graph": second_derivatives,
    "checkpoint": functools.partialmethod(checkpointed, use_reentrant=False),
    "reentrant checkpoint": functools.partialmethod(checkpointed, use_reentrant=True),
    "scan": scanned,
    "pure scan": functools.partialmethod(scanned, is_fn_pure=True),
    "jacrev": with_jacobian,
    "forward mode": with_tangent,
    "functional_call": with_inner_step,
    "distribution": with_distribution,
    "saved tensors": with_saved_tensor_hooks,
    "sync": with_a_sync,
}


@pytest.mark.parametrize("name", LOSSES)
def test_inside_a_training_step(name):
    twins = Twins(lambda each: optim.SGD(each, 0.1, 0.9), kind=training_with(LOSSES[name]))
    twins.warm_up().check_state()


def test_saved_tensor_hooks_around_a_call():
    def pack(tensor):
        return tensor.bfloat16().float() if tensor.is_floating_point() else tensor

    twins = Twins().warm_up()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), warned():
        twins.run()
    twins.check_state()


def test_without_fusion():
    with fusion(False):
        Twins().warm_up().check_state()
    assert count("KernelLaunch") == 0


def test_alike_layers_are_scanned():
    def loss(self, x, _):
        return torch_kiln.scan_layers(self.model, x, is_layer_pure=True).square().mean()

    model = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
    Twins(model=model, kind=training_with(loss)).warm_up().check_state()


def assert_trains_as_the_plain_device(kind, model, device):
    def train(wrap):
        training = kind(model, optim.Adam, device)
        step = wrap(training.step)
        torch.manual_seed(1)
        return on("cpu", ([step(*on(device, batch())) for _ in range(7)], training.state()))

    with replays(7 - WARM_UP):
        assert_identical(train(pure), train(lambda step: step))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_its_dropout_again(use_reentrant, device):
    kind = training_with(functools.partialmethod(checkpointed, use_reentrant=use_reentrant))
    assert_trains_as_the_plain_device(kind, mlp().insert(1, nn.Dropout()), device)


def test_autocast_inside(device):
    kind = training_with(torch.autocast("kiln", torch.bfloat16)(Training.loss))
    assert_trains_as_the_plain_device(kind, mlp(), device)


def test_autocast_around_some_calls_sees_new_weights(device):
    model, x = mlp().to(device), torch.randn(3, 4).to(device)
    function = pure(model)
    with torch.no_grad():
        for turn in range(5):
            for dtype in (None, torch.bfloat16, torch.float16):
                model[0].weight.mul_(0.9)
                with torch.autocast("kiln", dtype, dtype is not None):
                    with replays(1) if turn >= WARM_UP else warned():
                        actual = function(x)
                    assert_identical(actual, model(x).cpu())


def test_a_gradient_scaler():
    class Scaled(Training):
        def __init__(self, model, make_optimizer, device):
            super().__init__(model, make_optimizer, device)
            self.scaler = torch.amp.GradScaler(torch.device(device).type, growth_interval=3)

        def step(self, x, y):
            self.optimizer.zero_grad()
            self.scaler.scale(self.loss(x, y)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()

    twins = Twins(kind=Scaled)
    with warned():
        for turn in range(9):
            x, y = batch()
            twins(x * torch.nan if turn == 6 else x, y)
    twins.check_state()
    assert twins.mine.scaler.get_scale() == twins.theirs.scaler.get_scale()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_inside", [False, True], ids=["around", "inside"])
def test_inference(mode, is_inside):
    pair = pair_of(
        lambda device: (mode() if is_inside else lambda model: model)(mlp().to(device).forward),
        inputs=lambda: batch()[:1],
    )
    with torch.enable_grad() if is_inside else mode():
        result = pair.warm_up()(torch.randn(8, 4))
    assert not result.requires_grad
    assert is_inside or result.is_inference() == (mode is torch.inference_mode)


def test_gradients_for_each_sample():
    def make(device):
        model = mlp().to(device)

        def loss(weights, x, y):
            return functional.cross_entropy(func.functional_call(model, weights, x), y)

        weights = {name: each.detach() for name, each in model.named_parameters()}
        return functools.partial(func.vmap(func.grad(loss), (None, 0, 0)), weights)

    pair_of(make, inputs=batch).warm_up()


AROUND = {
    "vmap": lambda f: func.vmap(f),
    "grad": lambda f: func.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x,)),
    "scan": lambda f: lambda x: torch_kiln.scan(lambda c, y: (f(c + y), c), x[0], x),
    "pure scan": lambda f: (
        lambda x: torch_kiln.scan(lambda c, y: (f(c + y), c), x[0], x, is_fn_pure=True)
    ),
    "region": lambda f: torch_kiln.compile(f),
    "full graph": lambda f: torch_kiln.compile(lambda x: f(x) + 1, full_graph=True),
    "pure": lambda f: pure(lambda x: f(f(x)) + 1),
    "twice": pure,
}


@pytest.mark.parametrize("name", AROUND)
def test_a_replayed_function_is_called_by_another(name, device):
    inner = Pair(lambda x: x.sin() * 2).warm_up()
    mine, theirs = AROUND[name](inner.replayed), AROUND[name](inner.eager)
    with warned():
        for _ in range(6):
            x = torch.randn(5, 5)
            assert_same(mine(x.to(device)), theirs(x), **CLOSE)
    with replays(1):
        inner.run()


@pytest.mark.parametrize("wrap", [pure, torch_kiln.compile], ids=["pure", "region"])
def test_an_outer_function_sees_the_state_of_an_inner_one(wrap):
    options = {"function": torch.sin}
    inner = wrap(lambda x: options["function"](x))
    pair = Pair(lambda x: options["function"](x) + 1, lambda x: inner(x) + 1).warm_up()
    options["function"] = torch.cos
    pair.settle()


def test_a_function_calls_itself(device):
    @pure
    def power(x, depth):
        return x if depth == 0 else x * power(x, depth - 1)

    assert [power(torch.tensor(turn).to(device), 2).item() for turn in range(6)] == [
        turn**3 for turn in range(6)
    ]
    assert count("ReplayedCall") == 6 - WARM_UP


def test_a_full_graph_is_replayed(device):
    twins = Twins()
    twins.replayed = torch_kiln.compile(twins.mine.step, full_graph=True, is_fn_pure=True)
    twins.warm_up().check_state()


def test_a_decorated_method_serves_each_instance(device):
    class Scaled(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.layer, self.function = nn.Linear(5, 2).requires_grad_(False), function

        def plain(self, x):
            return self.function(self.layer(x))

        forward = torch_kiln.compile(is_fn_pure=True)(plain)

    models = [Scaled(each).to(device) for each in (torch.sin, torch.sin, torch.cos)]
    models.append(copy.deepcopy(models[0]))
    for turn in range(5):
        with replays(4) if turn == 4 else warned():
            for model in models:
                assert_identical(model(x := torch.randn(5).to(device)), model.plain(x).cpu())


def test_a_model_holds_its_own_replayed_function(device):
    model = nn.Linear(5, 2).requires_grad_(False).to(device)
    model.step = pure(lambda x: model(x))
    x = torch.randn(5).to(device)
    with replays(2):
        for _ in range(WARM_UP + 2):
            model.step(x)
    assert_identical(copy.deepcopy(model)(x), model.step(x).cpu())


def test_torch_compile_inside():
    options = types.SimpleNamespace(offset=2)

    def function(x):
        return x.sin() + options.offset

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    pair = Pair(function, lambda x: compiled(x))
    with warned() as texts, replays(0):
        for options.offset in [2] * 8 + [3]:
            pair.run()
    assert "torch.compile" in texts[0]


def test_torch_compile_around(device):
    inner, x = pure(lambda x: x * 2), torch.ones(1).to(device)
    compiled = torch.compile(lambda x: inner(x) + 1, backend="eager", fullgraph=True)
    with replays(0):
        assert [compiled(x).item() for _ in range(5)] == [3] * 5


def test_a_custom_operator_with_state_runs_each_time(device):
    calls = []

    @torch.library.custom_op("replay_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * (1 + len(calls) // 6)

    function, x = pure(lambda x: counted(x) + 1), torch.ones(1).to(device)
    with warned():
        assert [function(x).item() for _ in range(7)] == [2] * 5 + [3] * 2


class State(TensorDataClass):
    memory: torch.Tensor
    policy: TensorDistribution
    task: str = "walk"


def test_containers_in_and_out(device):
    def function(steps):
        policy = TensorDistribution(TanhNormal, loc=steps["seen", "x"], scale=0.5, event_dims=1)
        state = State(memory=steps["reward"] * 2, policy=policy, shape=steps.shape)
        return torch.stack([steps, steps])[:, 1:], state, policy.log_prob(steps["seen", "x"].tanh())

    def leaves(stacked, state, density):
        return stacked["seen", "x"], state.memory, state.policy.mode, density, stacked.shape

    replayed = pure(function)
    with replays(6 - WARM_UP):
        for _ in range(6):
            steps = TensorDict({"reward": torch.randn(3), "seen": {"x": torch.randn(3, 2)}}, (3,))
            assert_same(leaves(*replayed(steps.to(device))), leaves(*function(steps)), **CLOSE)
