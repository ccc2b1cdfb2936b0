"""PyTorch's features work on the device as they do on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_kiln
from tests.support import assert_identical, assert_same, check, count, peak_bytes, unfused


def check_module(module, function, *inputs, **tolerances):
    """Compare what `function(module, *inputs)` returns, and then the gradients and buffers."""

    def run(*inputs):
        moved = copy.deepcopy(module).to(inputs[0].device)
        result = function(moved, *inputs)
        return result, [p.grad for p in moved.parameters()], moved.state_dict()

    return check(run, *inputs, **tolerances)


def forward_and_backward(module, x):
    y = module(x)
    (y.float() * torch.linspace(-1, 1, y.numel()).view(y.shape).to(y.device)).sum().backward()
    return y


def test_autocast_defaults_to_bfloat16_from_a_convolution_into_batch_norm():
    def function(module, x):
        with torch.autocast(x.device.type):
            y = module(x)
            loss = nn.functional.mse_loss(y, torch.ones_like(y))
        loss.backward()
        assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
        return y

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 4)
    )
    # A few units in bfloat16's last place, at the size of these values.
    check_module(model, function, torch.randn(4, 3, 8, 8), rtol=2**-6, atol=2**-6)
    assert "native_batch_norm" not in unfused()


def test_a_cut_inside_the_cpus_autocast_keeps_its_precision(device):
    x = torch.randn(8, 8)
    product = x.to(device) @ x.to(device)
    with torch.autocast("cpu"), torch.inference_mode():
        torch_kiln.sync()
    assert_same(product, x @ x)


def test_grad_scaler_skips_an_overflow():
    def function(module, x):
        scaler = torch.amp.GradScaler(x.device.type, growth_interval=2)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        scales = []
        for factor in (1, 1e36, 1, 1):
            optimizer.zero_grad()
            scaler.scale(module(x).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [2**16, 2**15, 2**15, 2**16]

    check_module(nn.Linear(3, 2), function, torch.randn(4, 3))


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpointing_with_dropout_gives_the_same_gradients_in_less_memory(is_reentrant, device):
    def block():
        return nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 32))

    blocks = nn.ModuleList(block() for _ in range(12)).to(device)
    x = torch.randn(1024, 32).to(device).requires_grad_()

    def run(call):
        def step():
            y = x
            for block in blocks:
                y = y + call(block, y)
            y.square().mean().backward()

        torch.manual_seed(1)
        blocks.zero_grad()
        return peak_bytes(step), [parameter.grad.cpu() for parameter in blocks.parameters()]

    plain_peak, expected = run(lambda block, y: block(y))
    peak, gradients = run(lambda block, y: checkpoint(block, y, use_reentrant=is_reentrant))
    assert_same(gradients, expected)
    assert peak < 0.3 * plain_peak


def test_inference_mode():
    def function(module, x):
        with torch.inference_mode():
            y = module(x)[0].mul_(2)
        assert y.is_inference()
        return y + 1

    check_module(nn.LSTM(3, 4), function, torch.randn(5, 2, 3))


def curved(x):
    return (x.sin() * x).softmax(0)[0] + nn.functional.layer_norm(x, x.shape)[1]


def second_derivative(x):
    (first,) = torch.autograd.grad(curved(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


TRANSFORMS = {
    "double backward": second_derivative,
    "grad": torch.func.grad(curved),
    "jvp": lambda x: torch.func.jvp(curved, (x,), (x * 2,)),
    "hessian": torch.func.hessian(curved),
    "vmap": lambda x: torch.func.vmap(torch.func.grad(curved))(x.outer(x)),
    "functionalize": torch.func.functionalize(lambda x: x.clone()[1:].mul_(2)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    check(TRANSFORMS[name], torch.randn(5, dtype=torch.float64))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind, is_packed):
    def function(module, x):
        def run(x):
            if not is_packed:
                return module(x)[0]
            packed = nn.utils.rnn.pack_padded_sequence(x, [3, 6, 2], enforce_sorted=False)
            return nn.utils.rnn.pad_packed_sequence(module(packed)[0])[0]

        return forward_and_backward(run, x)

    check_module(kind(4, 5, num_layers=2, bidirectional=True), function, torch.randn(6, 3, 4))
    assert not unfused().keys() & {"sigmoid", "tanh", "mul"}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("trains", [True, False])
def test_transformer_encoder_with_a_padding_mask(trains):
    def function(module, x, mask):
        with torch.set_grad_enabled(trains):
            return module(x, src_key_padding_mask=mask)

    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(16)).train(trains)
    check_module(
        encoder, function, torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [5]])
    )


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_embeddings(layer, kind):
    def function(module, tokens):
        optimizer = kind(module.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            for part in tokens:
                module(part[None]).square().sum().backward()
            optimizer.step()
        assert module.weight.grad.is_sparse

    check_module(layer(10, 4, sparse=True), function, torch.tensor([[1, 2, 2], [1, 5, 9]]))


@pytest.mark.parametrize(
    "kind", [nn.BatchNorm2d, lambda n: nn.InstanceNorm2d(n, track_running_stats=True)]
)
def test_statistics_come_from_a_forward_pass_whose_output_is_dropped(kind):
    def function(module, x):
        module(x)
        module(x * 2)

    check_module(kind(3), function, torch.randn(4, 3, 5, 5))


def test_channels_last():
    def function(module, x):
        last = torch.channels_last
        y = forward_and_backward(module.to(memory_format=last), x.to(memory_format=last))
        assert y.is_contiguous(memory_format=last)
        return y

    model = nn.Sequential(nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.ReLU(), nn.MaxPool2d(2))
    check_module(model.double(), function, torch.randn(2, 3, 9, 11, dtype=torch.float64))


def test_sizes_that_depend_on_data():
    def function(x):
        y = (x * 3).round()
        y[y < 0] = 7
        return y.nonzero(), y[y > 1], y.unique(return_counts=True), y.repeat_interleave(y.long())

    check(function, torch.randn(20))
    assert count("aten::nonzero") == 1


def test_the_gradient_of_a_filled_value_counts_each_index_once():
    def function(x, value, index):
        return torch.autograd.grad(x.index_fill(0, index, value.requires_grad_()).sum(), value)

    check(function, torch.randn(6, 2), torch.tensor(2.0), torch.tensor([4, 1, 4, 3]))


def test_a_users_operator_runs_at_the_call(device):
    seen = []

    @torch.library.custom_op("kiln_test::shift", mutates_args=["total"], device_types="cpu")
    def shift(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        seen.append(x.numpy().tolist())
        total.add_(x)
        return x + len(seen)

    x, total = torch.ones(2, device=device) * 2, torch.zeros(2, device=device)
    early = total + 5
    y = shift(x, total)
    assert seen == [[2, 2]]
    assert (y.device, y.tolist(), total.tolist(), early.tolist()) == (
        device,
        [3, 3],
        [2, 2],
        [5, 5],
    )


def test_a_users_autograd_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, grad):
            return grad * 3 * context.saved_tensors[0] ** 2 / grad.abs().max().item()

    check(lambda x: torch.autograd.grad(Cube.apply(x).sum(), x), torch.randn(5, requires_grad=True))


def test_the_default_dtype_at_recording_decides(device):
    x = torch.tensor([1, 2]).to(device)
    torch.set_default_dtype(torch.float64)
    try:
        results = x / 3, x.atan()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(results, (x.cpu().double() / 3, x.cpu().double().atan()))


def test_the_accelerator_and_its_memory_statistics(device):
    accelerator = torch.accelerator
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("kiln", 1)
    before = accelerator.memory_allocated()
    # The second is allocated by ATen.
    x = torch.ones(2**20, device=device)
    y = x.logcumsumexp(0)
    accelerator.synchronize()
    assert 2**23 <= accelerator.memory_allocated() - before < 1.1 * 2**23
    del x, y
    assert accelerator.memory_allocated() == before < accelerator.memory_reserved()
    accelerator.empty_cache()
    accelerator.empty_host_cache()
    assert accelerator.memory_reserved() == before < accelerator.max_memory_reserved()
    free, total = accelerator.get_memory_info()
    assert 0 < free <= total


def test_a_timed_event_waits_for_the_work_before_it(device):
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    start.record()
    x = torch.ones(3, device=device)
    end.record()
    assert count("ExecuteComputation") == 1
    assert start.elapsed_time(end) > 0
    assert x.tolist() == [1, 1, 1]


def test_pinned_memory(device):
    pinned = torch.arange(4.0).pin_memory()
    assert (pinned.is_pinned(), pinned[2:].is_pinned(), pinned.clone().is_pinned()) == (
        True,
        True,
        False,
    )
    assert_identical(pinned.to(device, non_blocking=True).to("cpu", non_blocking=True), pinned)


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_what_cannot_work_names_the_operator_and_the_way_out(device):
    options = (0.1, 0, torch.qint8)
    with pytest.raises(NotImplementedError, match=r"aten::quantize_per_tensor .* with \.cpu\(\)"):
        torch.quantize_per_tensor(torch.ones(3, device=device), *options)
    with pytest.raises(NotImplementedError, match=r"aten::empty_quantized .* Keep it on the CPU"):
        torch.quantize_per_tensor(torch.ones(3), *options).to(device)


@pytest.mark.parametrize("bounds", [(), (0, 3), (1, 1)])
def test_histc_counts_integers_as_cuda_does(device, bounds):
    values = torch.randint(6, (50,), dtype=torch.int32)
    assert_identical(values.to(device).histc(4, *bounds), values.double().histc(4, *bounds).int())
    check(lambda x: x.histc(4, *bounds), values.float())
