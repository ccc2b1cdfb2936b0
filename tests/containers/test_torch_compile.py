"""Containers under stock `torch.compile`."""

import copy
import operator

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.distributions import Distribution, Normal
from torch.utils._pytree import tree_map

from examples import dreamer
from tests.containers import samples
from tests.containers.samples import State, assert_equal, leaves
from torch_kiln.containers import StraightThroughOneHot, TanhNormal, TensorDict, TensorDistribution

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def with_entry(x):
    x = x.clone()
    x["new", "deep"] = x["scalar"] * 2
    x["state"].scalar = x.pop("scalar")
    x.update({"scalar": x["new", "deep"], "inner": {"more": x["state"].vector}})
    del x["new"]
    return x.exclude(("inner", "more"))


def with_dataclass(x):
    state = State(vector=x["state"].vector, scalar=x["scalar"], label="new", shape=x.shape)
    return TensorDict({**x, "state": state}, x.shape)


def with_distributions(x):
    vector = x["inner", "vector"]
    p = TensorDistribution(Normal, loc=vector, scale=2.0, event_dims=1)
    q = TensorDistribution(TanhNormal, loc=vector, scale=vector.exp(), event_dims=1)
    r = TensorDistribution(StraightThroughOneHot, logits=vector)
    score = p.log_prob(vector + 1) + q.entropy() + p.kl_divergence(p * 2) + r.kl_divergence(r * 2)
    # A one-hot sample sums to 1, and tanh stays below it, whatever is drawn.
    return x + score + r.rsample().sum(-1).detach() + (q.sample().abs() <= 1).all(-1)


# Each keeps the batch shape, which is (any, 4).
OPERATIONS = [
    lambda x: x[None, ..., ::1][0],
    lambda x: x[:, torch.tensor([3, 0, 1, 1])],
    lambda x: x[:, [1, 0, 3, 2]],
    lambda x: assign(x, (slice(None), 0), x[:, -1]),
    lambda x: assign(x, (..., torch.tensor([2])), 1.5),
    lambda x: assign(x, x["scalar"] > 1.4, x[0, 0]),
    lambda x: x.contiguous().view(-1).reshape(x.shape),
    lambda x: x[:, :1].expand(-1, 4) + x,
    lambda x: x.permute(1, 0).transpose(0, -1),
    lambda x: x.unsqueeze(1).squeeze(1),
    lambda x: torch.cat(x.split(3, 1)[::-1], 1),
    lambda x: torch.stack(x.unbind(1)[::-1], dim=1),
    lambda x: x.gather(1, torch.arange(3, -1, -1, device=x.device).expand(x.shape)),
    lambda x: torch.where(x["scalar"] > 2, x, x * 2),
    lambda x: x.to(x.device).float().to(torch.float64).double(),
    lambda x: x.clone() + x.detach() + x.long().bool(),
    lambda x: (1 - x) * x / 3 - x["scalar"] * x**2,
    lambda x: (x.abs() + 1).sqrt().log().clamp(0.1, 3),
    lambda x: x.apply(lambda leaf: leaf.sin()),
    lambda x: x.apply(lambda a, b: a * b, x + 1),
    lambda x: x.exclude("scalar").update(x.select("scalar", ("inner", "vector"))),
    lambda x: x.flatten_keys().unflatten_keys(),
    lambda x: tree_map(torch.cos, x),
    with_entry,
    with_dataclass,
    with_distributions,
]


def chain_input(batch):
    state = State(vector=samples.leaf(batch, 4, 3), scalar=samples.leaf(batch, 4), shape=(batch, 4))
    inner = {"vector": samples.leaf(batch, 4, 2)}
    return TensorDict(
        {"scalar": samples.leaf(batch, 4), "inner": inner, "state": state}, (batch, 4)
    )


def chain(x):
    for operation in OPERATIONS:
        x = operation(x)
    return x


def assert_matches_eager(compiled, function, x):
    sources = [leaf.requires_grad_() for leaf in leaves(x).values()]
    results = [compiled(x), function(x)]
    assert_equal(*results, exact=False)
    losses = [sum(leaf.square().sum() for leaf in leaves(each).values()) for each in results]
    gradients = [torch.autograd.grad(loss, sources, materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*gradients)


def compiled_code():
    codes = [reference() for reference in torch._dynamo.convert_frame.input_codes.seen]
    return {code.co_filename for code in codes if code}


def test_a_chain_of_all_operations_is_one_frame():
    def with_mask(x):
        x = chain(x)
        return x[x["scalar"] > x["scalar"].mean()].unsqueeze(0)[:, 0] * 2

    backend = CompileCounterWithBackend("eager")
    compiled = torch.compile(with_mask, backend=backend, fullgraph=True, dynamic=True)
    for batch in (5, 6, 9):
        assert_matches_eager(compiled, with_mask, chain_input(batch))
    assert backend.frame_count == 1
    assert not counters["graph_break"]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_a_tensor_as_the_left_operand(name):
    def function(x):
        return getattr(operator, name)(x["a"], x)

    x = TensorDict({"a": samples.leaf(3), "b": samples.leaf(3, 3)}, (3,))
    assert_equal(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


def test_inductor_gives_eagers_values_gradients_and_checks():
    def function(x):
        x = torch.where(x["a"] > 1, x, x[0] * 2)
        x[0] = x[1]
        x["a"] = TensorDistribution(Normal, loc=0.0, scale=x["b"], event_dims=1).entropy()
        return x

    compiled = torch.compile(function, fullgraph=True)
    # Large enough for parallel loops, in which a C++ exception would end the process.
    x = TensorDict({"a": samples.leaf(20_000), "b": samples.leaf(20_000, 2)}, (20_000,))
    assert_matches_eager(compiled, function, x)
    with torch.no_grad():
        x[77] = torch.tensor(2.0)
        x["b"][77] = -1
    with pytest.raises(RuntimeError, match="key 'scale': expected values that satisfy 'positive'"):
        compiled(x)


def test_graph_breaks_between_operations():
    source = "def broken(x):\n"
    for number in range(len(OPERATIONS)):
        source += f"    x = OPERATIONS[{number}](x)\n    torch._dynamo.graph_break()\n"
    scope = {"OPERATIONS": OPERATIONS, "torch": torch}
    exec(source + "    return x", scope)

    backend = CompileCounterWithBackend("eager")
    compiled = torch.compile(scope["broken"], backend=backend)
    assert_matches_eager(compiled, chain, chain_input(5))
    frames = backend.frame_count
    assert len(OPERATIONS) - 4 <= frames <= len(OPERATIONS)
    assert list(counters["graph_break"].values()) == [len(OPERATIONS)]
    assert_matches_eager(compiled, chain, chain_input(5))
    assert backend.frame_count == frames


def test_a_frame_that_dynamo_gives_up_does_not_compile_the_containers_methods():
    """After a graph break in a loop, Dynamo compiles each function that the loop calls."""

    def loop(x):
        for number in range(20):
            torch._dynamo.graph_break()
            x = TensorDict({**x, f"key{number}": x["scalar"]}, x.shape)
            x = torch.stack([x, x.abs().sqrt()])[1].unsqueeze(0).squeeze(0) + number
            x = x.apply(lambda leaf: leaf.cos())
        return x

    assert_matches_eager(torch.compile(loop, backend="eager"), loop, samples.nested((3,)))
    assert __file__ in compiled_code()
    assert not [name for name in compiled_code() if "torch_kiln/containers" in name]


def test_a_graph_break_inside_an_applied_function():
    def breaking(leaf):
        leaf = leaf.sin()
        torch._dynamo.graph_break()
        return leaf.cos()

    def function(x):
        return (x + 1).apply(breaking) * 2

    x = TensorDict({str(rank): samples.leaf(3, *[2] * rank) for rank in range(12)}, (3,))
    assert_matches_eager(torch.compile(function, backend="eager"), function, x)


def test_key_order_and_batch_size_do_not_recompile():
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: x[1:] * 2, backend=backend, fullgraph=True)
    for batch, keys in enumerate(["abc", "cba", "bac", "acb", "cab", "bca"], 3):
        x = TensorDict({key: samples.leaf(batch, 2) for key in keys}, (batch,))
        assert_equal(compiled(x), x[1:] * 2)
    # Dynamo makes a size dynamic when it has seen it change.
    assert backend.frame_count == 2


def test_changes_to_an_input_are_seen_outside():
    def change(x):
        x[0] = x[1]
        x["inner", "added"] = x["scalar"] + 1
        x["state"].vector = x["matrix"] * 2
        x["state"].label = "changed"

    actual = samples.nested((3,))
    expected = actual.clone()
    torch.compile(change, backend="aot_eager", fullgraph=True)(actual)
    change(expected)
    assert_equal(actual, expected)
    assert actual["state"].label == "changed"


def test_pytorchs_own_validation_does_not_break_the_graph():
    def entropy(logits):
        return TensorDistribution(StraightThroughOneHot, logits=logits).entropy()

    compiled = torch.compile(entropy, backend="eager", fullgraph=True)
    # The first call of torch.compile turns it off.
    Distribution.set_default_validate_args(True)
    logits = torch.randn(3, 4)
    torch.testing.assert_close(compiled(logits), entropy(logits))


def gradients(agent, episodes, horizon):
    torch.manual_seed(horizon)
    agent.zero_grad()
    losses = agent.accumulate_gradients(episodes, horizon)
    return losses, [parameter.grad for parameter in agent.parameters()]


def test_dreamer_with_changing_horizon_and_batch():
    eager = dreamer.Agent()
    agent, backend = copy.deepcopy(eager), CompileCounterWithBackend("eager")
    agent.compile_steps(torch.compile(backend=backend, fullgraph=True, dynamic=True))
    frames = []
    for horizon in range(2, 16):
        episodes = dreamer.random_episodes(35 + 2 * horizon)[:, : 3 + 2 * (horizon % 3)]
        actual, expected = (gradients(each, episodes, horizon) for each in (agent, eager))
        torch.testing.assert_close(actual, expected)
        frames.append(backend.frame_count)
    # The first state of a loop needs no gradient, so each loop's body has two forms.
    assert frames == [6] * len(frames)
    assert not counters["graph_break"]


def test_a_whole_dreamer_rollout_is_one_frame():
    agent, backend = dreamer.Agent(), CompileCounterWithBackend("eager")
    compiled = torch.compile(agent, backend=backend, fullgraph=True)
    episodes = dreamer.random_episodes(5)[:, :1]
    results = []
    for run in (compiled, agent, compiled):
        torch.manual_seed(0)
        losses = run(episodes, 1)
        results.append((losses, torch.autograd.grad(sum(losses), list(agent.parameters()))))
    torch.testing.assert_close(results[0], results[1])
    assert backend.frame_count == 1
