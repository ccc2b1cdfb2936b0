"""Arguments and results: their shapes, their memory, and where they lie."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_kiln
from tests.replay.twins import WARM_UP, Pair, Twins, pair_of, pure, replays, warned
from tests.replay.twins import batch as labelled
from tests.support import assert_identical, assert_same, count, on


def test_shapes_alternate():
    twins = Twins()
    twins.run(4)
    compiled = count("KernelCompile")
    for rows in [5, 8, 11] * 5:
        twins(*labelled(rows))
    twins.check_state()
    assert count("RecordedCall") == 7
    assert count("KernelCompile") == compiled


def test_empty_and_single_rows_alternate():
    pair = Pair(lambda x: (x * 2, x.sum(0), len(x)))
    for turn in range(5):
        with replays(3) if turn >= WARM_UP else warned():
            for rows in (3, 0, 1):
                pair(torch.randn(rows, 4))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.T,
        lambda x: x.double(),
        lambda x: x[:1].expand(4, 4),
        lambda x: torch._neg_view(x),
        lambda x: x[None],
    ],
    ids=["strides", "dtype", "expanded", "negated", "rank"],
)
def test_an_argument_of_another_layout(change, device):
    def function(x):
        return x.flatten(-2) * 2 + x.sum()

    replayed = pure(function)
    for turn in range(10):
        x = torch.randn(4, 4)
        view = change if turn >= 5 else lambda x: x
        assert_same(replayed(view(x.to(device))), function(view(x)))
    assert count("ReplayedCall") >= 4


def test_batches_are_slices_of_one_tensor(device):
    data = torch.randn(40, 3)
    moved, function = data.to(device), pure(lambda x, y: x.mul_(2).sum() + y.sum())
    with replays(9 - WARM_UP):
        for start in range(0, 36, 4):
            rows = slice(start, start + 4)
            actual = function(moved[rows], moved[36:])
            assert_same(actual, data[rows].mul_(2).sum() + data[36:].sum())
    assert_identical(moved, data)


def write_one_read_other(x, y):
    x.add_(1)
    return x * y


ALIASES = {
    "apart": lambda base: (base[:4], base[4:8]),
    "same": lambda base: (base[:4],) * 2,
    "equal views": lambda base: (base[:4], base[:4]),
    "behind": lambda base: (base[:4], base[2:6]),
    "ahead": lambda base: (base[3:7], base[2:6]),
    "other storage": lambda base: (base[:4], base[:4].clone()),
}


@pytest.mark.parametrize("first", ALIASES)
def test_arguments_begin_or_cease_to_overlap(first, device):
    function = pure(write_one_read_other)

    def check(name):
        base = torch.randn(9)
        moved = base.to(device)
        assert_same(function(*ALIASES[name](moved)), write_one_read_other(*ALIASES[name](base)))
        assert_identical(moved, base)

    with replays(2):
        for _ in range(WARM_UP + 2):
            check(first)
    for name in ALIASES:
        check(name)


def test_an_argument_turns_out_to_be_the_state(device):
    def make(device):
        total = torch.ones(5).to(device)
        return lambda x: write_one_read_other(total, x), total

    (eager, total), (function, my_total) = make("cpu"), make(device)
    pair = Pair(eager, function).warm_up()
    for view in (lambda x: x, torch.detach):
        assert_same(pair.replayed(view(my_total)), eager(view(total)))


def test_two_leaves_become_one(device):
    function = pure(lambda x, y: (x * y).sum().backward())
    with replays(2):
        for _ in range(WARM_UP + 2):
            function(*on(device, [torch.ones(2, requires_grad=True)] * 2))
    x = torch.full((2,), 3.0, device=device, requires_grad=True)
    function(x, x)
    assert x.grad.tolist() == [6, 6]


def test_the_offset_of_an_argument_matters(device):
    data = torch.arange(20.0).to(device)
    function = pure(lambda x: x.as_strided((2,), (2,), x.storage_offset() + 1) + x.storage_offset())
    with warned():
        for start in [0] * 5 + [3, 7]:
            assert function(data[start : start + 4]).tolist() == [2 * start + 1, 2 * start + 3]


def test_results_and_gradients_are_never_overwritten():
    twins, kept, expected = Twins(), [], []
    for _ in range(8):
        loss = twins(*labelled())
        kept.append((loss, twins.mine.model[0].weight.grad))
        expected.append(on("cpu", kept[-1]))
    assert_identical(kept, expected)
    assert count("ReplayedCall") == 8 - WARM_UP


RESULTS = {
    "zeros": lambda x: torch.zeros_like(x),
    "constant": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "view of a constant": lambda x: torch.arange(4.0).to(x.device)[1:],
    "clone": lambda x: x.clone(),
    "empty": lambda x: x[:0] + 1,
    "transposed": lambda x: (x[:, None] * x).T[1:],
    "bits": lambda x: (x + 1).view(torch.int32),
    "conjugate": lambda x: torch.complex(x, x).conj(),
}


@pytest.mark.parametrize("name", RESULTS)
def test_the_user_may_write_to_a_result(name):
    pair = Pair(RESULTS[name])
    with replays(3):
        for _ in range(WARM_UP + 3):
            x = torch.randn(5)
            result = pair(x)
            assert result.stride() == pair.eager(x).stride()
            result.add_(1)


def test_results_alias_what_they_alias_in_eager(device):
    def function(x):
        doubled = x * 2
        return x, x[1:], doubled, doubled[1:], doubled

    replayed = pure(function)
    with replays(2):
        for _ in range(WARM_UP + 2):
            x = torch.ones(6).to(device)[3:]
            same, view, doubled, part, again = replayed(x)
            assert same is x
            assert again is doubled
            view.add_(1)
            part.add_(5)
            assert (x.tolist(), doubled.tolist()) == ([1, 2, 2], [2, 7, 7])


def test_a_result_is_the_next_argument(device):
    function, x = pure(lambda x: x * 2 + 1), torch.zeros(3).to(device)
    with replays(8 - WARM_UP):
        for _ in range(8):
            x = function(x)
    assert x.tolist() == [255] * 3


def test_pending_work_keeps_its_order_around_a_call(device):
    function, x = pure(lambda x: x.mul_(2)), torch.ones(2).to(device)
    seen = []
    with replays(6 - WARM_UP):
        for _ in range(6):
            seen.append(x.add_(1) + 0)
            function(x)
    assert [each.tolist()[0] for each in seen] == [2, 5, 11, 23, 47, 95]


def test_autograd_notices_a_write_by_a_replay(device):
    function, x = pure(lambda x: x.add_(1)), torch.ones(2).to(device)
    for _ in range(WARM_UP):
        function(x)
    product = (torch.ones(2, device=device, requires_grad=True) * x).sum()
    with replays(1):
        function(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_result_that_needs_a_gradient_gets_it():
    twins = Twins()
    forward = pure(twins.mine.model)
    with warned():
        for _ in range(6):
            x = torch.randn(3, 4)
            forward(x.to("kiln")).square().sum().backward()
            twins.theirs.model(x).square().sum().backward()
    twins.check_state()


def test_an_argument_with_a_history_passes_its_gradient_on(device):
    function = pure(lambda y: y.square().sum().backward())
    x = torch.ones(2, device=device, requires_grad=True)
    with warned():
        for _ in range(6):
            function(x * 3)
    assert x.grad.tolist() == [6 * 18] * 2


def test_a_retained_graph_is_there_afterwards(device):
    weight = torch.ones(2, device=device, requires_grad=True)

    @pure
    def function(x):
        loss = (weight * x).sum()
        loss.backward(retain_graph=True)
        return loss

    with warned():
        for _ in range(6):
            function(torch.ones(2).to(device)).backward()
    assert weight.grad.tolist() == [12, 12]


def test_a_part_of_the_graph_that_no_pass_has_freed_is_there_afterwards(device):
    weight = torch.ones(2, device=device, requires_grad=True)

    @pure
    def function(x):
        hidden = weight * x
        torch.autograd.grad(hidden.square().sum(), hidden)
        return hidden

    with warned():
        for _ in range(6):
            function(torch.ones(2).to(device)).sum().backward()
    assert weight.grad.tolist() == [6, 6]


def test_the_gradient_of_an_argument_is_left_on_it(device):
    function = pure(lambda x: x.requires_grad_().square().sum().backward())
    with replays(6 - WARM_UP):
        for turn in range(6):
            x = torch.full((2,), float(turn)).to(device)
            function(x)
            assert (x.requires_grad, x.grad.tolist()) == (True, [2 * turn] * 2)


MOVES = {
    "to": lambda x, device: x.to(device),
    "non_blocking": lambda x, device: x.to(device, non_blocking=True),
    "with a dtype": lambda x, device: x.to(device, torch.float64),
    "as_tensor": lambda x, device: torch.as_tensor(x, device=device),
    "copy_": lambda x, device: torch.empty(x.shape, device=device).copy_(x),
    "twice": lambda x, device: x.to(device).add_(1) + x.to(device),
}


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T[1:]], ids=["dense", "sliced"])
@pytest.mark.parametrize("name", MOVES)
def test_a_batch_from_the_cpu_is_moved_inside(name, layout, device):
    function = pure(lambda x: MOVES[name](x, device) * 2)
    with replays(7 - WARM_UP):
        for _ in range(7):
            x = layout(torch.randn(3, 4))
            assert_same(function(x), MOVES[name](x, device).cpu() * 2)


ON_THE_HOST = {
    "computed": lambda x, device: (x * 2).to(device),
    "sliced": lambda x, device: x[1:].to(device) * 2,
    "element": lambda x, device: x.to(device) * x[0],
    "item": lambda x, device: x.to(device) * x[0].item(),
    "list": lambda x, device: x.to(device) * x.tolist()[1],
    "numpy": lambda x, device: x.to(device) * float(np.asarray(x).sum()),
    "index": lambda x, device: x.to(device)[x.argsort()],
    "in a list": lambda x, device: x.to(device) * torch.tensor([*x]).to(device),
    "written": lambda x, device: x.add_(1).to(device) * 2,
    "written by numpy": lambda x, device: x.numpy().__iadd__(1).shape[0] * x.to(device),
    "result": lambda x, device: (x.to(device) * 2).cpu(),
}


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_the_host_computes_with_a_batch_that_was_the_same_so_far(name, device):
    function = pure(ON_THE_HOST[name])
    with warned():
        for x in [torch.arange(4.0)] * 6 + [torch.randn(4), torch.randn(4)]:
            mine, theirs = x.clone(), x.clone()
            assert_same(function(mine, device), ON_THE_HOST[name](theirs, "cpu"))
            assert_identical(mine, theirs)


def test_a_batch_from_numpy(device):
    function = pure(lambda x: torch.as_tensor(x, device=device) * 2)
    with warned():
        for x in [np.ones(3, np.float32)] * 6 + [np.zeros(3, np.float32)]:
            assert function(x).tolist() == (x * 2).tolist()


def test_a_leaf_on_the_cpu_gets_its_gradient(device):
    weight = torch.ones(2, requires_grad=True)
    function = pure(lambda x: (weight.to(device) * x).sum().backward())
    with warned():
        for _ in range(6):
            function(torch.ones(2).to(device))
    assert weight.grad.tolist() == [6, 6]


def test_a_model_on_the_cpu_runs_as_written():
    model = nn.Linear(2, 2).requires_grad_(False)
    function = pure(model)
    with warned() as texts, replays(0):
        for _ in range(6):
            assert_identical(function(x := torch.randn(2)), model(x))
    assert len(texts) == 1


Parts = collections.namedtuple("Parts", ["first", "second"])


def test_pytrees_in_and_out():
    def function(batch, *rest, scale=2, extra=None):
        (x,), parts = batch["x"], batch["parts"]
        return {"a": [x * scale, (parts.first + rest[0],)], "b": Parts(x.max(0), extra), "c": ()}

    pair = Pair(function)
    with replays(6 - WARM_UP):
        for _ in range(6):
            x, y, z = torch.randn(3, 4)
            result = pair({"x": [x], "parts": Parts(y, None)}, z, scale=3)
            assert type(result["b"]) is Parts
            assert result["b"].first.values.item() == x.max()
            result["a"].clear()
    pair({"parts": Parts(y, None), "x": [x]}, z, scale=3)
    pair({"x": [x], "parts": Parts(y, None)}, z, extra=3)


def test_a_dataclass_in_and_out(device):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    takes, gives = pure(lambda batch: batch.x * 2), pure(lambda x: Batch(x * 2))
    # It is no pytree, so only Python can make one.
    with warned(), replays(6 - WARM_UP):
        for turn in range(6):
            x = torch.full((1,), turn).to(device)
            assert takes(gives(x)).item() == 4 * turn


def test_a_slice_among_the_arguments():
    pair = Pair(lambda x, rows: x[rows] * 2)
    with replays(6 - WARM_UP):
        for _ in range(6):
            pair(torch.randn(5), slice(1, 3))
    pair(torch.randn(5), slice(2, 4))


def test_state_that_is_assigned_and_not_written():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(5))
            self.last, self.before = torch.zeros(5), torch.zeros(5)

        def forward(self, x):
            self.average = 0.9 * self.average + x
            self.last, self.before = x, self.last
            return self.average + self.before.to(x.device)

    pair = pair_of(lambda device: Recurrent().to(device))
    with warned():
        pair.settle()


def test_the_state_of_an_lstm_is_kept_in_a_tuple():
    def make(device):
        cell, state = nn.LSTMCell(5, 3).to(device), None

        @torch.no_grad()
        def function(x):
            nonlocal state
            state = cell(x, state)
            return state[0]

        return function

    with warned() as texts, replays(0):
        pair_of(make).run(7)
    assert "it changes state" in texts[0]


def test_two_buffers_swap_their_roles():
    def make(device):
        buffers = [torch.zeros(5).to(device), torch.ones(5).to(device)]

        def function(x):
            torch.add(buffers[1], x, out=buffers[0])
            buffers.reverse()
            return buffers[0] * buffers[1]

        return function

    pair_of(make).warm_up().run(3)


def test_a_hook_keeps_the_latest_activation(device):
    model, seen = nn.Sequential(nn.Tanh(), nn.ReLU()), {}
    model[0].register_forward_hook(lambda _, __, y: seen.update(hidden=y))
    function = pure(model)
    for _ in range(8):
        function((x := torch.randn(3)).to(device))
        assert_same(seen["hidden"], x.tanh())
    assert count("ReplayedCall") >= 4


DRAWS = {
    "dropout": lambda x, rate: functional.dropout(x, 0.5),
    "moving rate": functional.dropout,
    "several": lambda x, rate: torch.randn_like(x) * torch.rand(9, device=x.device).sum(),
    "in place": lambda x, rate: x.clone().uniform_().bernoulli_(rate),
    "unused": lambda x, rate: (torch.rand_like(x), x + 1)[1],
    "attention": lambda x, rate: functional.scaled_dot_product_attention(
        *[x.view(1, 1, 8, 8)] * 3, dropout_p=0.3
    ),
    "permutation": lambda x, rate: x[torch.randperm(64, device=x.device)],
    "multinomial": lambda x, rate: x.softmax(0).multinomial(1),
    "before a branch": lambda x, rate: torch.rand_like(x) * (2 if (x + 1)[0] > 1 else 3),
}


def draws_of(function, device):
    """With draws in between, a new seed, and a state that is restored."""
    torch.manual_seed(1)
    results = []
    for turn in range(14):
        results.append(function(torch.randn(64).to(device), 0.1 + turn / 20))
        if turn == 6:
            state = torch.get_device_module(device).get_rng_state()
        elif turn == 8:
            results.append(torch.rand(3, device=device))
        elif turn == 10:
            torch_kiln.manual_seed(5)
        elif turn == 12:
            torch.get_device_module(device).set_rng_state(state)
    return on("cpu", [*results, torch.rand(3, device=device)])


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_the_plain_devices(name, device):
    with warned():
        assert_identical(draws_of(pure(DRAWS[name]), device), draws_of(DRAWS[name], device))
    assert count("ReplayedCall") >= (7 if name == "before a branch" else 14 - WARM_UP)


def seeding(x, _):
    torch.manual_seed(3)
    return x + 1


def forking(x, _):
    with torch.random.fork_rng(device_type="kiln"):
        torch_kiln.manual_seed(1)
        return torch.rand_like(x)


def own_generator(x, _):
    return torch.rand(3, generator=torch.Generator(x.device).manual_seed(1), device=x.device)


@pytest.mark.parametrize("function", [seeding, forking, own_generator])
def test_a_function_that_seeds(function, device):
    with warned():
        assert_identical(draws_of(pure(function), device), draws_of(function, device))
