"""CPU tensors and CPU generators beside kiln tensors."""

import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils import _pytree as pytree

import torch_kiln
from tests.replay.twins import WARM_UP, pure, replays, warned
from tests.support import assert_identical, assert_same, count, integers, on

UP, DOWN = "ImplicitTransferToDevice", "ImplicitTransferFromDevice"


def _assigned(x, y):
    x = x.clone()
    x[1:] += y[:2]
    x[y.detach().argmax(0)[:1]] = y[:1]
    return x


def _statistics(x, y):
    mean, variance = y.detach()[0].clone(), y.detach()[1].abs()
    return F.batch_norm(x, mean, variance, y[2], training=True), mean, variance


def _lstm(x, y):
    weights = [torch.cat([y] * 4) / 2, torch.cat([y.T] * 4) / 4]
    return torch.lstm(x[None], (x[None], y[None]), weights, False, 1, 0.0, True, False, False)


CALLS = {
    "arithmetic": lambda x, y: (x * y + x) / (y.abs() + 1),
    "in place": lambda x, y: x.clone().mul_(y).addcmul_(x, y),
    "into a view": _assigned,
    "a running sum": lambda x, y: x.sum().add_(y.sum()),
    "out": lambda x, y: torch.add(x.detach(), 1, out=y.detach().new_empty(0)),
    "two outs": lambda x, y: torch.max(
        x.detach(), 0, out=(x.detach().new_empty(3), y.new_empty(3, dtype=torch.long))
    ),
    "lists": lambda x, y: (torch.cat([x, y]), torch.stack([x.sum(), y.sum()])),
    "foreach": lambda x, y: torch._foreach_add([x.detach(), y.detach()], [y.detach()] * 2),
    "indices": lambda x, y: (x[y.argmax(0)], x.gather(0, y.argsort(0)), x[y > 0]),
    "embedding": lambda x, y: F.embedding(y.argmax(0), x),
    "masks": lambda x, y: (x.masked_fill(y > 0, 1), torch.where(x > 0, y, 0)),
    "linear": lambda x, y: F.linear(x[None], y, y[0]),
    "convolution": lambda x, y: F.conv2d(x[None, None], y[None, None], y[0, :1], padding=1),
    "losses": lambda x, y: F.cross_entropy(x, y.argmax(0), x.detach()[0].abs()) + F.mse_loss(x, y),
    "batch norm": _statistics,
    "attention": lambda x, y: F.scaled_dot_product_attention(*[t[None, None] for t in (x, y, y)]),
    "lstm": _lstm,
    "gru cell": lambda x, y: torch.gru_cell(x, x, *[torch.cat([y] * 3)] * 2),
    "own checks": lambda x, y: (
        (torch.inner(x, y), torch.block_diag(x, y), torch.meshgrid(x[0], y[0], indexing="ij")),
        torch.stft(x.flatten(), 3, 1, window=y[0], return_complex=True).abs(),
        (x.take_along_dim(y.argsort(), 1), x.quantile(y.detach().sum().sigmoid())),
    ),
    "lengths": lambda x, y: pack_padded_sequence(x, y.new_tensor([3, 2, 2]).long()).data,
    "sparse": lambda x, y: torch.sparse.mm(x.detach().to_sparse(), y),
}


def _with_gradients(function, places, inputs):
    leaves = [on(place, each) for place, each in zip(places, inputs, strict=True)]
    results = pytree.tree_leaves(function(*leaves))
    tracked = [each for each in results if each.requires_grad]
    torch.autograd.backward(tracked, [torch.ones(each.shape) for each in tracked])
    assert all(each.grad is None or each.grad.device == each.device for each in leaves)
    return results, [each.grad for each in leaves]


@pytest.mark.parametrize("name", CALLS)
def test_either_operand_may_be_on_the_cpu(name, device):
    inputs = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    expected = _with_gradients(CALLS[name], ("cpu", "cpu"), inputs)
    for places in itertools.permutations(("cpu", device)):
        assert_same(_with_gradients(CALLS[name], places, inputs), expected)
        with torch.inference_mode():
            results = CALLS[name](
                *(x.detach().to(at) for x, at in zip(inputs, places, strict=True))
            )
        assert_same(pytree.tree_leaves(results), expected[0])


def test_a_cpu_operand_is_copied_once_at_the_call(device):
    x, weight = torch.ones(3), torch.ones(3, device=device, requires_grad=True)
    product = x * weight * torch.tensor(2.0)
    x.zero_()
    product.sum().backward()
    assert (count(UP), count(DOWN), count("ExecuteComputation")) == (1, 0, 0)
    assert product.device == device
    assert product.tolist() == weight.grad.tolist() == [2, 2, 2]


def test_a_tensor_that_is_written_or_gathered_from_stays_on_the_cpu(device):
    total, data = torch.zeros(2), torch.arange(1000.0)
    alias = total.numpy()
    total += torch.ones(2, device=device)
    assert alias.tolist() == [1, 1]
    rows = data[torch.tensor([7, 3]).to(device)]
    assert_identical(rows, torch.tensor([7.0, 3.0]))
    assert (rows.is_cpu, count(UP), count(DOWN)) == (True, 0, 2)


def test_results_have_eagers_strides_and_dtypes(device):
    row, x = torch.ones(3, 1, dtype=torch.float64), torch.ones(4, 3).T
    for other in (row.expand(3, 4), torch.ones(8, 3).T[:, ::2], torch.ones(3, 4).long()):
        mine, theirs = other + x.to(device), other + x
        assert (mine.stride(), mine.dtype) == (theirs.stride(), theirs.dtype)


def test_higher_derivatives_and_transforms(device):
    x, y = torch.randn(3), torch.randn(3)

    def program(y):
        def function(x):
            return (x * y).sin().sum()

        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(function(leaf), leaf, create_graph=True)
        return (
            torch.autograd.grad(first.square().sum(), leaf),
            torch.func.vmap(torch.func.grad(function))(x.expand(2, 3)),
            torch.func.jvp(function, (x,), (x,)),
        )

    assert_same(program(y.to(device)), program(y))


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, scale, x, y):
        context.scale = scale
        return torch.from_numpy(x.numpy() * scale).add(y)

    @staticmethod
    def backward(context, gradient):
        return None, torch.from_numpy(gradient.numpy() * context.scale), gradient


def test_a_custom_function_may_return_gradients_on_either_device(device):
    inputs = integers(3, grad=True), integers(3, grad=True)
    results = [
        _with_gradients(lambda x, y: ThroughNumpy.apply(3, x, y), places, inputs)
        for places in itertools.product(("cpu", device), repeat=2)
    ]
    assert_identical(results[1:], results[:1] * 3)


def test_autocast_casts_cpu_operands_too(device):
    layer, x = nn.Linear(4, 4).to(device), torch.randn(2, 4)
    with torch.autocast("kiln"):
        assert_identical(layer(x), layer(x.to(device)).cpu())


def test_the_devices_generator_does_not_serve_the_cpu(device):
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.rand(3, generator=torch.Generator(device))


DRAWS = {
    "factories": lambda x, g: [
        torch.randn(40, generator=g, device=x.device),
        torch.randint(9, (5,), generator=g, device=x.device),
        torch.randperm(9, generator=g, device=x.device),
        torch.rand_like(x, generator=g),
    ],
    "in place": lambda x, g: [x.clone().T.normal_(generator=g), x[:, ::2].uniform_(generator=g)],
    "init": lambda x, g: nn.init.trunc_normal_(x, generator=g),
    "bernoulli": lambda x, g: [torch.bernoulli(x, generator=g), x.bernoulli(0.5, generator=g)],
    "normal": lambda x, g: [torch.normal(*each, generator=g) for each in ((x, 2), (1, x), (x, x))],
    "multinomial": lambda x, g: [torch.multinomial(x, n, generator=g) for n in (1, 3)],
    "poisson": lambda x, g: torch.poisson(x * 9, generator=g),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_cpu_generator_draws_eagers_numbers(name, device):
    x = torch.rand(5, 8)
    mine, theirs = (torch.Generator().manual_seed(3) for _ in range(2))
    state = torch.kiln.get_rng_state()
    assert_same(DRAWS[name](x.to(device), mine), DRAWS[name](x, theirs))
    assert mine.get_state().equal(theirs.get_state())
    assert state.equal(torch.kiln.get_rng_state())


def _trainer(place, wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).to(place)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y) * torch.ones(1)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return wrap(step)


def test_a_step_with_batches_on_the_cpu_is_replayed(device):
    mine, theirs = _trainer(device, pure), _trainer("cpu", lambda step: step)
    for iterations, replayed in ((WARM_UP, 0), (4, 4)):
        with replays(replayed):
            for _ in range(iterations):
                batch = torch.randn(5, 4), torch.randint(3, (5,))
                assert_same(mine(*batch), theirs(*batch))


def test_a_replay_never_keeps_old_contents_of_the_cpu(device):
    table, total, generator = torch.ones(4), torch.zeros(4), torch.Generator()
    for function in (
        lambda x: x * table,
        lambda x: x * table + table.sum(),
        lambda x: torch.maximum(x, table),
        lambda x: x * table[1:].mean(0, keepdim=True),
        lambda x: x + total.zero_().add_(x * table),
        lambda x: (
            x + torch.rand(4, generator=generator.manual_seed(int(table[0])), device=x.device)
        ),
    ):
        replayed = pure(function)
        with warned():
            for step in range(WARM_UP + 4):
                table.add_(step > WARM_UP)
                x = torch.randn(4)
                assert_same(replayed(x.to(device)), function(x))


def test_the_backend_and_scan_take_cpu_operands(device):
    def function(x, weight):
        return (x @ weight + torch.arange(3)).relu()

    compiled = torch.compile(function, backend="kiln", fullgraph=True)
    for _ in range(2):
        inputs = integers(2, 3, grad=True), integers(3, 3, grad=True)
        expected = _with_gradients(function, ("cpu", "cpu"), inputs)
        assert_identical(_with_gradients(compiled, ("cpu", device), inputs), expected)

        shift, xs = integers(3), integers(4, 3)
        total, _ = torch_kiln.scan(
            lambda carry, x, shift=shift: (carry + x * shift, None),
            torch.zeros(3, device=device),
            xs.to(device),
            is_fn_pure=True,
        )
        assert_identical(total, (xs * shift).sum(0))


def test_dynamo_does_not_meet_the_wrappers_of_autograd():
    def step(x):
        ThroughNumpy.apply(3, x, x).sum().backward()
        return x.grad

    with warnings.catch_warnings(record=True, action="always") as caught:
        gradient = torch.compile(step, backend="eager")(torch.ones(2, requires_grad=True))
    assert gradient.tolist() == [4, 4]
    assert [each.message for each in caught if "torch_kiln" in str(each.message)] == []


def test_no_kernel_hides_a_decomposition_that_compilers_need():
    """Batch norm's makes its writes visible."""
    import torch._decomp
    import torch._refs

    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutogradPrivateUse1")
    hidden = set()
    for name in (each for each in names if each.startswith("aten::")):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if torch._C.DispatchKey.Autograd in operator.py_kernels:
            hidden.add(packet)
    # The device has its own.
    assert hidden == {"lstm", "gru", "rnn_relu", "rnn_tanh"}
