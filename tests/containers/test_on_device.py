"""On the kiln device, nothing about a container costs a compile."""

import copy
import random
import re

import pytest
import tensorcontainer
import tensordict
import torch

import torch_kiln
from examples import dreamer
from tests.containers.samples import assert_equal
from tests.containers.test_torch_compile import chain, chain_input
from tests.support import assert_same, count, unfused
from torch_kiln import containers, metrics

pytestmark = pytest.mark.usefixtures("empty_caches")

PACKAGES = {
    "torch_kiln": containers.TensorDict,
    "tensordict": tensordict.TensorDict,
    "tensorcontainer": tensorcontainer.TensorDict,
}
EVENTS = {"observation": (3, 5), "action": (7,), "reward": ()}


def new_lambda(number):
    """With code of its own, as a lambda written elsewhere in a program has."""
    return eval(f"lambda leaf: (leaf * {number / 50} + {number - 9}).tanh()")


def shuffled(entries, draw):
    return dict(draw.sample(list(entries.items()), len(entries)))


@pytest.mark.parametrize("package", PACKAGES)
def test_lambdas_unused_keys_key_order_and_batch_sizes(package, device):
    make, draw = PACKAGES[package], random.Random(0)

    def step(batch, function, unused):
        used = {key: torch.randn(batch, *event) for key, event in EVENTS.items()}
        data = used | {f"{draw.choice('amz')}{i}": torch.randn(batch, 2) for i in range(unused)}
        x = make(shuffled({key: leaf.to(device) for key, leaf in data.items()}, draw), (batch,))
        y = x.apply(function)
        y = torch.cat([y, x]).reshape(2, batch)
        y = torch.stack([y[1], y[0]]).unsqueeze(0).clone()
        results = {key: y[key] for key in EVENTS}
        del x, y
        torch_kiln.sync()
        expected = {key: torch.stack([leaf, function(leaf)])[None] for key, leaf in used.items()}
        assert_same(results, expected)

    step(11, new_lambda(200), 0)
    metrics.clear_all()
    lambdas = [new_lambda(number) for number in range(100)]
    for batch in range(2, 258):
        step(batch, lambdas[batch % 100], draw.randrange(12))
    assert count("KernelLaunch") > 0
    assert count("KernelCompile") == 0
    assert not unfused()


def test_key_order_gives_no_new_graph(device):
    draw = random.Random(0)
    data = {f"key{rank}": torch.randn(4, *[2] * rank) for rank in range(5)}
    for _ in range(20):
        x = containers.TensorDict(shuffled(data, draw), (4,), device)
        assert_same((x[1:] * 2).cpu().to_dict(), {key: leaf[1:] * 2 for key, leaf in data.items()})
    assert count("UncachedCompile") == 1


def test_the_chain_of_all_operations(device):
    def step(batch):
        x = chain_input(batch)
        assert_equal(chain(x.to(device)), chain(x), exact=False)

    step(5)
    metrics.clear_all()
    for batch in (2, 3, 4, 16, 17, 257):
        step(batch)
    assert count("KernelLaunch") > 0
    assert count("KernelCompile") == 0


def test_dreamer_gives_eagers_gradients_and_compiles_nothing(device, monkeypatch):
    # The device has a random stream of its own, so both sides draw on the host.
    rand, noise = torch.rand, torch.distributions.normal._standard_normal
    monkeypatch.setattr(
        torch, "rand", lambda *shape, device="cpu", **options: rand(*shape, **options).to(device)
    )
    monkeypatch.setattr(
        torch.distributions.normal,
        "_standard_normal",
        lambda shape, dtype, device: noise(shape, dtype, "cpu").to(device),
    )
    eager = dreamer.Agent()
    agent = copy.deepcopy(eager).to(device)

    def gradients(agent, episodes, horizon):
        torch.manual_seed(horizon)
        agent.zero_grad()
        losses = agent.accumulate_gradients(episodes, horizon)
        return losses, [parameter.grad for parameter in agent.parameters()]

    def step(batch, horizon):
        episodes = dreamer.random_episodes(batch)[:, :4]
        with torch_kiln.compile(full_graph=True):
            actual = gradients(agent, episodes.to(device), horizon)
        assert_same(actual, gradients(eager, episodes, horizon))

    for horizon in (2, 3, 4):
        step(5, horizon)
    metrics.clear_all()
    for batch, horizon in zip((2, 3, 4, 8, 16, 32, 33, 64, 7, 9), range(2, 12), strict=True):
        step(batch, horizon)
    assert count("ExecuteComputation") == 10
    assert count("KernelCompile") == 0


def test_the_example_learns(capsys):
    dreamer.main(["--steps", "100"])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"training: (\S+)", output))
    assert after > before * 0.7
    first, second = re.findall(r"(\d+) kernels", output)
    assert first == second != "0"
