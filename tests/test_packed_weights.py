"""Weights are packed once they have stayed the same for a few runs, and never go stale."""

import concurrent.futures
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_kiln
from tests.support import EXACT, assert_identical, assert_same, count, integers, on
from torch_kiln import metrics, runtime

ENOUGH_CALLS = 5


@pytest.fixture(autouse=True)
def _start_empty(device):
    torch.accelerator.empty_cache()
    metrics.clear_all()
    yield
    runtime.set_packed_weight_limit(2**30)


def no_zeros(*sizes):
    return integers(*sizes) * 2 + 1


def linear(device):
    layer = nn.Linear(96, 96, bias=False).requires_grad_(False)
    layer.weight.copy_(no_zeros(96, 96))
    return layer.to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (F.linear, [(16, 1300), (200, 1300)]),
        (F.linear, [(150, 3100), (70, 3100)]),
        (torch.mm, [(80, 300), (300, 531)]),
        (torch.bmm, [(3, 20, 100), (3, 100, 70)]),
        (F.conv2d, [(1, 100, 6, 6), (70, 100, 3, 3)]),
        (F.conv2d, [(2, 64, 40, 40), (80, 64, 3, 3)]),
        (F.conv2d, [(1, 96, 16, 16), (128, 96, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, groups=2), [(1, 128, 6, 6), (80, 64, 1, 3)]),
    ],
)
def test_packing_changes_no_bit(device, dtype, function, sizes):
    inputs = on(device, [torch.randn(each, dtype=dtype) for each in sizes])
    results = [function(*inputs).cpu() for _ in range(ENOUGH_CALLS)]
    assert_identical(results[1:], results[:-1])
    # Without instructions for bfloat16, a matrix's copy would be larger than itself.
    if dtype == torch.float32 or function is F.conv2d:
        assert count("PackedWeightReuse") >= 2
        assert metrics.packed_weight_bytes() >= inputs[1].nbytes


def test_a_frozen_convolution_is_packed_for_its_gradient_too(device):
    def gradient(x, weight):
        return torch.autograd.grad(F.conv2d(x, weight, stride=stride).square().sum(), x)[0]

    for stride in (1, 2):  # noqa: B007
        inputs = torch.randint(2, (2, 64, 20, 20)).float().requires_grad_(), no_zeros(64, 64, 3, 3)
        x, weight = on(device, inputs)
        for _ in range(ENOUGH_CALLS):
            assert_same(gradient(x, weight), gradient(*inputs), **EXACT)
    assert count("PackedWeight") >= 8


def replayed_write(layer, new):
    write = torch_kiln.compile(lambda x: layer.weight.copy_(x), is_fn_pure=True)
    for _ in range(ENOUGH_CALLS):
        write(layer.weight.clone())
    for _ in range(40):
        layer(torch.ones(20, 96, device=new.device)).cpu()
    assert metrics.packed_weight_bytes() > 0
    write(new)


def stepped(layer, new):
    layer.weight.grad = layer.weight - new
    torch.optim.SGD([layer.weight], lr=1).step()


def resized(layer, new):
    storage = layer.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(new.nbytes)
    layer.weight.copy_(new)


WRITES = {
    "in place": lambda layer, new: layer.weight.copy_(new),
    "from the CPU": lambda layer, new: layer.weight.copy_(new.cpu()),
    "data": lambda layer, new: layer.weight.data.copy_(new),
    "new data": lambda layer, new: setattr(layer.weight, "data", new),
    "transposed data": lambda layer, new: setattr(layer.weight, "data", layer.weight.data.T),
    "view": lambda layer, new: layer.weight.detach()[5, 7:8].add_(2),
    "bytes": lambda layer, new: layer.weight.view(torch.uint8).copy_(new.view(torch.uint8)),
    "storage": lambda layer, new: layer.weight.untyped_storage().copy_(new.untyped_storage()),
    "filled storage": lambda layer, new: layer.weight.untyped_storage().fill_(0),
    "resized storage": resized,
    "set_": lambda layer, new: layer.weight.set_(new),
    "out": lambda layer, new: torch.neg(new, out=layer.weight.data),
    "ATen": lambda layer, new: layer.weight.tril_(),
    "at once": lambda layer, new: layer.weight.masked_scatter_(new > 0, new),
    "load_state_dict": lambda layer, new: layer.load_state_dict({"weight": new.cpu()}),
    "optimizer": stepped,
    "replay": replayed_write,
    "backend": lambda layer, new: torch.compile(lambda w: w.add_(2), backend="kiln")(layer.weight),
}
CALLERS = {
    "plain": lambda layer: layer,
    "replayed": lambda layer: torch_kiln.compile(layer, is_fn_pure=True),
    "backend": lambda layer: torch.compile(lambda x: layer(x), backend="kiln"),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("caller", CALLERS)
def test_no_write_leaves_a_stale_copy(device, write, caller):
    torch.compiler.reset()
    layer, x = linear(device), integers(20, 96)
    call = CALLERS[caller](layer)
    before = [call(x.to(device)).cpu() for _ in range(2 * ENOUGH_CALLS)][-1]
    reused = count("PackedWeightReuse")
    call(x.to(device)).cpu()
    assert count("PackedWeightReuse") == reused + 1
    WRITES[write](layer, no_zeros(96, 96).to(device))
    results = [call(x.to(device)).cpu() for _ in range(ENOUGH_CALLS)]
    assert_identical(results, [x @ layer.weight.cpu().T] * ENOUGH_CALLS)
    assert not torch.equal(results[0], before)


def test_a_write_between_two_uses_in_one_cut(device):
    layer, x = linear(device), integers(20, 96).to(device)
    for _ in range(ENOUGH_CALLS):
        expected = layer(x).cpu()
    first = layer(x)
    layer.weight.neg_()
    assert_identical([layer(x), first], [-expected, expected])


def test_a_filter_that_gains_a_zero_leaves_winograds_method(device):
    x, weight = on(device, (integers(2, 64, 20, 20), no_zeros(64, 64, 3, 3)))
    for _ in range(ENOUGH_CALLS):
        F.conv2d(x, weight).cpu()
    weight[0, 0, 0, 0] = 0
    for _ in range(ENOUGH_CALLS):
        assert_identical(F.conv2d(x, weight), F.conv2d(x.cpu(), weight.cpu()))
    assert count("WinogradConvolution") == ENOUGH_CALLS


def test_cpu_tensors_are_never_packed_since_numpy_may_write_them():
    layer, x = linear("cpu"), integers(20, 96)
    call = torch.compile(layer, backend="kiln")
    for _ in range(2 * ENOUGH_CALLS):
        call(x)
    layer.weight.numpy()[3] += 2
    assert_identical(call(x), layer(x))
    assert count("KernelLaunch") > 0
    assert count("PackedWeight") == 0


def test_views_of_one_buffer_have_copies_of_their_own(device):
    x, weights = integers(20, 96), integers(3, 96, 96)
    views = [lambda w: w[0], lambda w: w[1], lambda w: w[1].T, lambda w: w[1, :, :64]]
    on_device = weights.to(device)
    for view in views * ENOUGH_CALLS:
        assert_identical(x.to(device) @ view(on_device), x @ view(weights))
    assert count("PackedWeight") == len(views)


@pytest.mark.parametrize(("batches_per_step", "most"), [(1, 0), (4, 3)])
def test_training_packs_next_to_nothing(device, batches_per_step, most):
    model = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 96)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(10):
        for _ in range(batches_per_step):
            loss = model(torch.randn(80, 96).to(device)).square().mean()
            loss.backward()
            loss.item()
        optimizer.step()
        optimizer.zero_grad()
    assert count("PackedWeight") <= most


def test_a_decoders_weights_are_not_packed_for_its_prompts(device):
    layer = linear(device)
    for rows in (20, 1) * ENOUGH_CALLS:
        layer(torch.ones(rows, 96, device=device)).cpu()
    assert count("PackedWeight") == 0


def test_the_copies_are_bounded_shown_and_freed(device):
    layers, x = [linear(device) for _ in range(6)], integers(20, 96).to(device)

    def run(chosen, times):
        for layer in chosen * times:
            assert_identical(layer(x), x.cpu() @ layer.weight.cpu().T)

    run(layers[:1], ENOUGH_CALLS)
    each = metrics.packed_weight_bytes()
    assert f"Packed weights: {each} bytes" in metrics.metrics_report()
    runtime.set_packed_weight_limit(2 * each)
    # A model that is larger than the limit keeps the copies that it has.
    run(layers[:4], 70)
    assert (count("PackedWeight"), metrics.packed_weight_bytes()) == (2, 2 * each)
    # The copies of a model that is no longer used are evicted.
    run(layers[4:], 40)
    assert (count("PackedWeight"), metrics.packed_weight_bytes()) == (4, 2 * each)
    layers.pop()
    assert metrics.packed_weight_bytes() == each
    runtime.set_packed_weight_limit(0)
    run(layers, ENOUGH_CALLS)
    assert (count("PackedWeight"), metrics.packed_weight_bytes()) == (4, 0)


def test_a_limit_must_be_a_number_of_bytes():
    with pytest.raises(ValueError, match="number of bytes"):
        runtime.set_packed_weight_limit(-1)
    with pytest.raises(TypeError):
        runtime.set_packed_weight_limit(1.5)


def test_threads_share_the_copies_while_they_are_dropped(device):
    model = nn.Sequential(linear(device), linear(device))
    x = integers(20, 96)
    expected = copy.deepcopy(model).cpu()(x)

    def serve(thread):
        for iteration in range(60):
            assert_identical(model(x.to(device)), expected)
            if thread == 0 and iteration % 10 == 0:
                torch.accelerator.empty_cache()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))
    assert count("PackedWeightReuse") > 0
