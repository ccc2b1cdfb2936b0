"""The state after an error, and where the error is raised."""

import copy
import os
import signal

import pytest
import torch
from torch import nn

import torch_kiln
from tests.support import assert_identical, assert_same, count, fusion, run_python, run_script


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def _both_ways(request):
    with fusion(request.param):
        yield


pytestmark = pytest.mark.usefixtures("_both_ways")

WRONG_CALLS = {
    "broadcast": lambda x: x + x[:, :2],
    "matmul": lambda x: x @ x,
    "dtype": lambda x: x.t() @ x.double(),
    "dim": lambda x: x.sum(5),
    "cat": lambda x: torch.cat([x, x.t()]),
    "view": lambda x: x.view(5),
    "cast in place": lambda x: x.long().mul_(0.5),
    "overflow": lambda x: x.byte().fill_(300),
    "overlap": lambda x: x[:1].add_(x.as_strided((1, 3), (0, 1))),
    "norm": lambda x: nn.functional.layer_norm(x, (4,)),
    "negative size": lambda x: x.new_zeros(-1),
    "without a rule": lambda x: x.flip(3),
}


@pytest.mark.parametrize("call", WRONG_CALLS)
def test_a_wrong_call_raises_eagers_error_at_the_call(call, device):
    x = torch.ones(2, 3)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        WRONG_CALLS[call](x)
    pending = x.to(device) * 2
    with pytest.raises(expected.type) as actual:
        WRONG_CALLS[call](pending)
    assert str(actual.value).splitlines()[0] == str(expected.value).splitlines()[0]
    assert_identical(pending, x * 2)


def test_a_number_on_the_cpu_is_read_at_the_call(device):
    x = torch.ones(3).to(device)
    number = torch.tensor(2.0)
    product = x * number
    number.zero_()
    assert product.tolist() == [2, 2, 2]


BAD_DATA = {
    "embedding": (lambda x, i: nn.functional.embedding(i, x), "embedding"),
    "index": (lambda x, i: x[i], "index"),
    "gather": (lambda x, i: x.gather(0, i.expand(3, 2)), "gather"),
    "label": (lambda x, i: nn.functional.cross_entropy(x[:2], i), "nll_loss"),
    "scatter": (lambda x, i: x.scatter(0, i[None], x[:1, :2]), "scatter"),
    "division": (lambda x, i: i // (i - 7), "floor_divide"),
    "remainder": (lambda x, i: i % (i - 7), "remainder"),
}


@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_raises_at_the_cut_and_nothing_reads_as_garbage(case, device):
    function, name = BAD_DATA[case]
    x, indices = torch.randn(4, 3), torch.tensor([1, 7])
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(x, indices)

    kept = torch.zeros(3).to(device)
    before = x.to(device) * 2
    failed = function(x.to(device), indices.to(device))
    derived, independent = failed * 2, before + 1
    kept.add_(1)
    with pytest.raises(expected.type, match=name):
        torch_kiln.sync()
    torch_kiln.sync()

    assert_identical((before, independent, kept), (x * 2, x * 2 + 1, torch.zeros(3)))
    for use in (failed.cpu, derived.cpu, derived.sum):
        with pytest.raises(expected.type, match=name):
            use()
    assert_identical(derived.fill_(3), torch.full_like(derived, 3, device="cpu"))


def test_a_failure_is_raised_even_if_its_result_was_dropped(device):
    torch.ones(3).to(device)[torch.tensor([3])]
    with pytest.raises(IndexError):
        torch_kiln.sync()


class ByHand:
    def __init__(self, parameters):
        self.parameters = list(parameters)

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self):
        for parameter in self.parameters:
            parameter.mul_(0.9).sub_(parameter.grad, alpha=0.1)
        torch_kiln.sync()


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.1),
    "by hand": ByHand,
}


def count_a_step(adam):
    for parameter in adam.param_groups[0]["params"]:
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        adam.state.setdefault(parameter, moments | {"step": torch.tensor(0.0)})["step"] += 1


@pytest.mark.parametrize("is_pending", [False, True], ids=["moved", "computed"])
@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bad_batch_leaves_the_last_good_weights(name, bad_step, is_pending, device):
    reference = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)).double()
    model = copy.deepcopy(reference).to(device)
    for parameter in model.parameters() if is_pending else ():
        parameter.data = parameter.data * 1
    optimizers = {each: OPTIMIZERS[name](each.parameters()) for each in (reference, model)}

    def step(model, label):
        tokens = torch.tensor([1, 2]).to(model[0].weight.device)
        optimizers[model].zero_grad()
        nn.functional.cross_entropy(model(tokens), torch.full_like(tokens, label)).backward()
        optimizers[model].step()

    for number in range(4):
        if number == bad_step:
            with pytest.raises(IndexError, match="Target 9 is out of bounds"):
                step(model, 9)
            assert_same(model.state_dict(), reference.state_dict())
            # The step count is on the host, and has already advanced.
            if name == "adamw" and optimizers[model].state:
                count_a_step(optimizers[reference])
        step(reference, 1)
        step(model, 1)
    assert_same(model.state_dict(), reference.state_dict())


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(4))
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, x):
        self.average.lerp_(x.detach().mean(0), 0.5)
        self.frozen.add_(self.average)
        return x


def with_buffers():
    return nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4), Averaging())


def built_there(model, device):
    with device:
        built = with_buffers()
    built.load_state_dict(model.state_dict())
    return built


def assigned(model, device):
    values = {name: value.to(device) * 1 for name, value in model.state_dict().items()}
    built = with_buffers()
    built.load_state_dict(values, assign=True)
    return built


WAYS_TO_BE_PENDING = {
    "built": built_there,
    "copied": lambda model, device: copy.deepcopy(copy.deepcopy(model).to(device)),
    "cast": lambda model, device: copy.deepcopy(model).double().to(device).float(),
    "assigned": assigned,
}


@pytest.mark.parametrize("way", WAYS_TO_BE_PENDING)
def test_buffers_survive_a_bad_first_batch(way, device):
    reference = with_buffers()
    model = WAYS_TO_BE_PENDING[way](reference, device)
    with pytest.raises(IndexError):
        model(torch.tensor([1, 2, 99]).to(device)).sum().item()
    assert_identical(model.state_dict(), reference.state_dict())
    tokens = torch.tensor([1, 2, 3])
    assert_same(model(tokens.to(device)), reference(tokens))
    assert_same(model.state_dict(), reference.state_dict())


def test_statistics_outside_a_module_survive_but_a_new_result_does_not(device):
    mean, variance, total = (torch.ones(4, device=device) for _ in range(3))
    failed = torch.ones(5, 4).to(device)[torch.tensor([1, 9])]
    total += failed.sum(0)
    with pytest.raises(IndexError):
        nn.functional.batch_norm(failed, mean, variance, training=True).cpu()
    assert mean.tolist() == variance.tolist() == [1] * 4
    with pytest.raises(IndexError):
        total.cpu()


def test_running_out_of_memory_leaves_no_half_of_an_update():
    run_script("""
        import resource, pytest
        device = torch_kiln.device()
        first, second = torch.zeros(2, 3).to(device)
        new = torch.ones(3, device=device) * 2
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
        first.add_(1)
        huge = torch.zeros(2**35, device=device)
        second.add_(1)
        with pytest.raises(torch.OutOfMemoryError, match="cannot allocate"):
            torch_kiln.sync()
        assert (first.tolist(), second.tolist(), new.tolist()) == ([0] * 3, [0] * 3, [2] * 3)
        with pytest.raises(torch.OutOfMemoryError):
            huge[0].item()
    """)


def test_an_impossible_size_raises_at_the_call(device):
    with pytest.raises(torch.OutOfMemoryError, match="past the device's limit of 256 GiB"):
        torch.zeros(2**40, device=device)


class Interrupted(torch.optim.Optimizer):
    def __init__(self, parameters, interrupts):
        super().__init__(parameters, {})
        self.interrupts = interrupts

    def step(self):
        first, second = self.param_groups[0]["params"]
        first.add_(1)
        for _ in range(self.interrupts):
            signal.raise_signal(signal.SIGINT)
        second.add_(1)


@pytest.fixture
def weights(device):
    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield [torch.zeros(()).to(device) for _ in range(2)]
    signal.signal(signal.SIGINT, original)


def test_ctrl_c_waits_for_the_end_of_an_update(weights):
    with pytest.raises(KeyboardInterrupt):
        Interrupted(weights, 1).step()
    assert count("ExecuteComputation") == 1
    assert [weight.item() for weight in weights] == [1, 1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait(weights):
    with pytest.raises(KeyboardInterrupt):
        Interrupted(weights, 2).step()
    assert weights[1].item() == 0


def test_ctrl_c_works_after_a_step_that_raised(weights):
    with pytest.raises(TypeError):
        Interrupted(weights, None).step()
    with pytest.raises(KeyboardInterrupt):
        os.kill(os.getpid(), signal.SIGINT)


def test_work_that_is_pending_at_exit_runs_and_its_error_is_reported():
    source = (
        "import torch, torch_kiln, threading\n"
        "x = torch.ones(3, device=torch_kiln.device())\n"
        "thread = threading.Thread(target=lambda: x.long() // 0); thread.start(); thread.join()\n"
        "y = x[torch.tensor([5])]"
    )
    errors = run_python("-c", source).stderr
    assert "index 5 is out of bounds" in errors
    assert "a thread ended before it learned of this error in its work" in errors
    assert "ZeroDivisionError" in errors
