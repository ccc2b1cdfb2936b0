"""The tables behave the same under every compiler, and on the device."""

import functools
import logging
import random

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import torch_kiln
from tests.embeddings.reference import as_batch, assert_same_state, make, random_batch, train
from tests.support import assert_identical, count, on

BACKENDS = ["eager", "aot_eager", "inductor", "kiln"]
SPECS = [(60, 8), (30, 8)]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    counters.clear()
    # This cache does not notice a change to an operator's gradient.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture(params=BACKENDS)
def compiled(request):
    return functools.partial(torch.compile, backend=request.param, fullgraph=True)


@pytest.fixture
def restarts():
    """Dynamo's messages about starting a frame again."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    handler.addFilter(lambda record: "restart" in record.getMessage().lower())
    logger = logging.getLogger("torch._dynamo.convert_frame")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(level)


def changing_batches(steps):
    rng = random.Random(0)
    # Dynamo always treats sizes of 0 and 1 apart.
    batches = (random_batch(rng, [60, 30], 3 + step % 7) for step in range(2 * steps))
    return [batch for batch in batches if len(batch[0]) > 1][:steps]


def test_the_restart_detector_works(restarts):
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x

    torch.compile(broken, backend="eager")(torch.ones(1))
    assert restarts


def test_a_thousand_changing_steps_compile_nothing(compiled, restarts, tmp_path):
    options = {"optimizer": "adam", "cache_rows": 40}
    ours, eager = (make(SPECS, storage=tmp_path / name, **options) for name in "ab")

    def forward(module, batch, coming):
        module.prefetch(*coming)
        return module(*batch)

    compiled_forward = compiled(forward)
    batches = changing_batches(1004)

    def run(steps):
        for step in steps:
            results = []
            for function, module in [(compiled_forward, ours), (forward, eager)]:
                module.lr = 0.1 / (1 + step)
                results.append(function(module, batches[step], batches[step + 1]))
                (results[-1] - 1).square().sum().backward()
            assert torch.equal(*results)

    run(range(3))
    warm = counters["stats"]["unique_graphs"], count("KernelCompile")
    with torch.compiler.set_stance("fail_on_recompile"):
        run(range(3, 1003))
    assert warm[0] > 0
    assert (counters["stats"]["unique_graphs"], count("KernelCompile")) == warm
    assert not counters["graph_break"]
    assert not restarts
    assert ours.cache_stats() == eager.cache_stats()
    assert ours.cache_stats()["evictions"] > 1000
    assert_same_state(ours, eager)


def test_calls_keep_their_order_and_number(compiled, tmp_path):
    options = {"deferred": True, "lr": 0.5, "cache_rows": 3}
    ours, eager = (make(SPECS, storage=tmp_path / name, **options) for name in "ab")

    def forward(module, indices, offsets):
        before = module(indices, offsets)
        module.step()
        module.zero_grad()
        module.flush()
        module(indices, offsets)
        return before, module(indices, offsets), module(indices, offsets)

    compiled_forward = compiled(forward)
    for _ in range(3):
        results = []
        for function, module in [(compiled_forward, ours), (forward, eager)]:
            results.append(function(module, *as_batch([1, 2, 1], [5, 6])))
            sum((result - 1).square().sum() for result in results[-1]).backward()
        assert_identical(*results)
    assert not torch.equal(*results[0][:2])
    assert ours.cache_stats() == eager.cache_stats()
    assert_same_state(ours, eager)


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_two_lookups_in_one_graph_with_sample_weights(compiled, pooling):
    def forward(module, indices, offsets, first, second):
        return module(indices, offsets, first), module(indices, offsets, second)

    outcomes = []
    for function in (compiled(forward), forward):
        module = make(SPECS, optimizer="adagrad", pooling=pooling)
        scales = [torch.rand(5, requires_grad=True) if pooling == "sum" else None for _ in range(2)]
        results = function(module, *as_batch([1, 2, 1], [5, 6]), *scales)
        torch.autograd.backward(results, [torch.randn(result.shape) for result in results])
        gradients = [each.grad for each in scales if each is not None]
        outcomes.append((results, gradients, module.state_dict()))
    assert_identical(*outcomes)


def test_one_graph_serves_other_tables_and_raises_their_errors(compiled):
    forward = compiled(lambda module, *batch: module(*batch))
    batch = as_batch([1], [2])
    forward(make(SPECS), *batch)
    other = make(SPECS, seed=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(forward(other, *batch), other(*batch))
        with pytest.raises(IndexError, match=r"table 1 .* sample 0 has the id 30"):
            forward(other, *as_batch([1], [30]))
    with torch.inference_mode():
        assert_identical(forward(other, *batch), other(*batch))


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.tables = make(SPECS, optimizer="rowwise_adagrad", **options)
        self.head = nn.Linear(16, 1)

    def forward(self, indices, offsets):
        return self.head(self.tables(indices, offsets))


def fit(model, forward, batches, device="cpu"):
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
    for step, batch in enumerate(batches):
        model.tables.lr = 0.1 / (1 + step)
        (forward(*on(device, batch)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return on("cpu", model.state_dict())


def test_a_compiled_model_trains_as_eager_does(compiled):
    model, eager = Model(), Model()
    batches = changing_batches(5)
    actual = fit(model, compiled(model, dynamic=True), batches)
    torch.testing.assert_close(actual, fit(eager, eager, batches))


# Inductor has no code generator for the device.
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "inductor"])
def test_a_compiled_model_on_the_device_trains_as_eager_does(backend, device):
    model, eager = Model(), Model()
    batches = changing_batches(5)
    actual = fit(model, torch.compile(model, backend=backend, fullgraph=True), batches, device)
    torch.testing.assert_close(actual, fit(eager, eager, batches))


def test_a_thousand_changing_steps_on_the_device_compile_nothing(device, tmp_path):
    model, eager = Model(storage=tmp_path, cache_rows=20), Model()
    batches = changing_batches(1010)
    fit(model, model, batches[:10], device)
    warm = count("KernelCompile"), count("UncachedCompile")
    actual = fit(model, model, batches[10:], device)
    assert (count("KernelCompile"), count("UncachedCompile")) == warm
    assert count("KernelLaunch") > 1000
    assert model.tables.cache_stats()["evictions"] > 1000
    fit(eager, eager, batches[:10])
    torch.testing.assert_close(actual, fit(eager, eager, batches[10:]))


@pytest.mark.parametrize(
    ("tables_on", "batch_on"), [("kiln", "kiln"), ("cpu", "kiln"), ("kiln", "cpu")]
)
def test_on_the_device_a_lookup_before_an_update_sees_the_old_rows(tables_on, batch_on):
    outcomes = []
    for module, place in [(make(SPECS).to(tables_on), batch_on), (make(SPECS), "cpu")]:
        indices, offsets = on(place, as_batch([0, 1, 0], [4, 5]))
        scales = torch.full((5,), 2.0, device=place, requires_grad=True)
        batch = (indices + 1, offsets, scales * 2)
        unread = module(*batch) * 2
        train(module, *batch)
        outcomes.append((unread, module(*batch), scales.grad, module.state_dict()))
    assert outcomes[0][0].device.type == "kiln"
    assert outcomes[0][3]["step"] == 1
    assert_identical(*outcomes)


@pytest.mark.parametrize("name", ["state_dict", "flush", "cache_stats", "to_embedding_bags"])
def test_host_calls_cut_the_trace(device, name):
    module = make(SPECS)
    pending = torch.ones(3, device=device) + 1
    getattr(module, name)()
    assert count("ExecuteComputation") == 1
    assert pending.tolist() == [2, 2, 2]


def test_failed_work_on_the_device_updates_nothing(device):
    module = make(SPECS).to(device)
    result = module(*as_batch([1], [2]))
    loss = nn.functional.cross_entropy(result, torch.tensor([99], device=device))
    with pytest.raises(IndexError, match="out of bounds"):
        loss.backward()
    torch_kiln.sync()
    assert_same_state(module, make(SPECS))


def test_checkpointing_updates_once():
    module, plain = make(SPECS), make(SPECS)
    batch = as_batch([1, 2, 1], [5, 6])
    checkpoint(lambda: module(*batch).sin(), use_reentrant=False).sum().backward()
    plain(*batch).sin().sum().backward()
    assert_same_state(module, plain)
