"""Optimizers, loops and checkpoints, against eager PyTorch."""

import copy
import json
import threading

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.utils.serialization as xser
from torch import nn
from torch_xla.amp import GradScaler, syncfree
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.experimental import assume_pure, callback, fori_loop, gru
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.scan import scan, value_and_grad_partitioned
from torch_xla.utils.checkpoint import checkpoint

from tests.support import assert_identical, assert_same, check, counts, on

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "maximize": True}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.6)}),
    ("AdamW", {"weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_syncfree_optimizers_skip_steps_without_a_read(device, name, options):
    expected = torch.randn(5, requires_grad=True)
    actual = on(device, expected)
    reference = getattr(torch.optim, name)([expected], 0.1, **options)
    optimizer = getattr(syncfree, name)([actual], 0.1, **options)
    for step, is_bad in enumerate([1.0, 0.0, None, 1.0, 0.0, 0.0, None]):
        expected.grad = torch.randn(5) * (torch.nan if is_bad else 1)
        actual.grad = expected.grad.to(device)
        if step == 5:
            optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        optimizer.step(found_inf=None if is_bad is None else torch.tensor(is_bad).to(device))
        if not is_bad:
            reference.step()
        assert_same(actual, expected)
    assert counts("aten::") == {}
    with pytest.raises(ValueError, match="found_inf"):
        optimizer.step(found_inf=torch.ones(1))


@pytest.mark.parametrize("library", [torch.optim, syncfree])
def test_the_scaler_follows_pytorchs(device, library):
    def train(device, scaler, library):
        weight = torch.ones(3, device=device, requires_grad=True)
        optimizer = library.Adam([weight], 0.1)
        for factor in (1, torch.inf, 2, 3, 4):
            optimizer.zero_grad()
            scaler.scale((weight * factor).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight

    ours, theirs = GradScaler(growth_interval=2), torch.amp.GradScaler("cpu", growth_interval=2)
    actual = train(device, ours, library)
    assert (counts("aten::") == {}) == (library is syncfree)
    assert_same(actual, train("cpu", theirs, torch.optim))
    assert ours.state_dict() == theirs.state_dict()


def test_gradient_accumulation_gives_the_whole_batchs_gradient(device):
    reference, x = nn.Linear(3, 2), torch.randn(4, 5, 3)
    model, start = copy.deepcopy(reference).to(device), torch.zeros((), device=device)
    for _ in range(2):
        expected = reference(x).square().mean()
        expected.backward()
    alone = gradient_accumulation(lambda x: model(x).square().mean(), [x.to(device)], model)
    loss, steps = gradient_accumulation(
        lambda x, steps: (model(x).square().mean(), steps.add_(1)), [x.to(device)], model, start
    )
    assert_same([alone, loss, model.weight.grad], [expected, expected, reference.weight.grad])
    assert (start.item(), steps.item()) == (0, 4)
    for tensors in ([], [x, x[:2]], [x[:0]], [1]):
        with pytest.raises(ValueError, match="iterable_tensors"):
            gradient_accumulation(model, tensors, model)


def test_a_scan_leaves_its_first_carry_alone(device):
    start = torch.zeros(2, device=device)
    total, _ = scan(lambda carry, x: (carry.add_(x), None), start, torch.ones(3, 2, device=device))
    assert (start.tolist(), total.tolist()) == ([0, 0], [3, 3])
    with pytest.raises(ValueError, match="callable"):
        scan(1, start, start)


@pytest.mark.parametrize("rate", [0, 0.5])
def test_the_parts_of_a_scans_step_give_autograds_gradient(device, rate):
    def body(carry, x):
        return nn.functional.dropout(carry * x["a"], rate).sin(), carry + x["b"]

    carry, a, b = torch.randn(3, 16).to(device)
    x = {"a": a.requires_grad_(), "b": b}
    forward, alias_input, backward = value_and_grad_partitioned(body, carry, x)
    with xm.fork_rng():
        results = body(leaf := carry.clone().requires_grad_(), x)
    expected = torch.autograd.grad(results, (leaf, a), (b, a))
    new_carry, (y, partial) = forward(carry, x)
    for_carry, for_x = backward(b, (a, alias_input(partial, x)))
    assert_same((new_carry, y, for_carry, for_x["a"]), on("cpu", (*results, *expected)))
    assert for_x["b"] is None


def test_the_other_loops(device):
    low, high, one = torch.tensor([2, 5, 1]).to(device)
    assert fori_loop.fori_loop(low, high, lambda x: x * 2, one) == [0, 8]
    assert fori_loop.while_loop(lambda x, top: x < top, lambda x, _: [x * 3], [one], [high]) == [9]
    layer = gru.GRU(3, 4, 2)
    check(lambda x: copy.deepcopy(layer).to(x.device)(x), torch.randn(5, 2, 3))


def test_checkpointing_repeats_the_dropout(device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(nn.functional.dropout, x)
    y.sum().backward()
    assert x.grad.equal(y)
    assert set(y.tolist()) == {0, 2}


def test_a_checkpointed_module_runs_twice_and_keeps_its_gradients(device):
    reference, x, calls = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 3), []
    model = checkpoint_module(copy.deepcopy(reference).to(device))
    model[0].register_forward_pre_hook(lambda *_: calls.append(1))
    model(input=x.to(device)).sum().backward()
    reference(x).sum().backward()
    assert_same(model[0].weight.grad, reference[0].weight.grad)
    assert (len(calls), model.state_dict().keys()) == (2, reference.state_dict().keys())


def test_a_checkpoint_in_parts(device, tmp_path):
    path, state = tmp_path / "model.pt", nn.BatchNorm1d(2).to(device).state_dict()
    for data in ([torch.ones(1, device=device) for _ in range(9)], {"model": state, "epoch": 3}):
        xser.save(data, str(path))
    with pytest.raises(TypeError, match="pickle"):
        xser.save([state["bias"], threading.Lock()], path)
    loaded = xser.load(path)
    assert_identical(state, loaded["model"])
    assert (loaded["epoch"], loaded["model"]._metadata) == (3, state._metadata)
    assert b"torch_xla.utils.serialization\nTensorReference" in path.read_bytes()
    assert sorted(each.name for each in tmp_path.rglob("*")) == [
        *("model.pt", "model.pt.tensors"),
        *(f"tensor_{index}.pt" for index in range(5)),
    ]


def test_a_profile_has_the_scopes_and_operators(device, tmp_path):
    seen = []
    xp.start_trace(tmp_path / "new")
    with pytest.raises(RuntimeError, match="only one"):
        xp.start_trace(tmp_path)
    with xp.StepTrace("a step", step_num=1):
        xp.trace_me("a function")(torch.sinh)(torch.ones(2, device=device))
        xm.add_step_closure(seen.append, (1,))
    xp.stop_trace()
    (file,) = (tmp_path / "new").iterdir()
    names = {event["name"] for event in json.loads(file.read_text())["traceEvents"]}
    assert {"a step", "a function", "aten::sinh"} <= names
    assert seen == [1]
    with pytest.raises(RuntimeError, match="no profile"):
        xp.stop_trace()
    with pytest.raises(NotImplementedError, match="start_server"):
        xp.trace_detached("localhost:1", tmp_path)


def test_hints_change_no_value(device):
    x = torch.ones(8, device=device)
    with torch_xla.experimental.eager_mode_context(True) as earlier:
        assert (earlier, torch_xla.experimental.is_eager_mode()) == (False, True)
        xm.optimization_barrier_([y := x + 1])
    assert not torch_xla.experimental.is_eager_mode()
    assert callback.on_ready_event(y).is_set()
    assert assume_pure.PureModule(nn.ReLU())(y).tolist() == [2] * 8
    state, draw = (
        xm.get_rng_state(),
        assume_pure.assume_pure(torch.rand_like, add_rng_seed_argument=True),
    )
    assert draw(x, rng_seed=1).equal(draw(x, rng_seed=1))
    assert not draw(x, rng_seed=1).equal(draw(x, rng_seed=2))
    assert xm.get_rng_state() == state
    torch_xla._XLAC._xla_set_mat_mul_precision("highest")
    assert torch_xla.backends.get_mat_mul_precision() == "highest"
