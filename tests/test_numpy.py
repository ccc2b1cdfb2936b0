"""Arrays that share a kiln tensor's memory, which have to mean what they do in eager."""

import io
import threading

import numpy as np
import pytest
import torch
from torch import nn

import torch_kiln
from tests.fuzz.machine import Bindings
from tests.fuzz.programs import check as check_program
from tests.replay.twins import WARM_UP, pure, replays, warned
from tests.support import assert_identical, assert_same, count, integers, on


def both(program, device):
    """`program` gets a device, and has to give the same on each."""
    assert_identical(program(device), program("cpu"))


@pytest.mark.parametrize("export", [lambda x: x.numpy(), np.asarray, np.from_dlpack])
def test_each_side_sees_the_others_writes_in_the_programs_order(export, device):
    def program(place):
        x = torch.arange(6.0).to(place) * 2
        before = x + 1
        array = export(x[2:])
        array[0] = 100
        between = x + 1
        array[1] = 200
        x.mul_(3)
        seen = array.copy()
        x[3:].copy_(between[:3])
        del x
        return before, between, seen, array

    both(program, device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.complex64], ids=str)
def test_an_array_has_eagers_layout(dtype, device):
    x = integers(4, 6).to(dtype)
    for view in (torch.t, lambda x: x[1:, ::2], lambda x: x[0].expand(3, 6), lambda x: x[1, 2]):
        mine, theirs = view(x.to(device)).numpy(), view(x).numpy()
        assert (mine.dtype, mine.strides, mine.tolist()) == (
            theirs.dtype,
            theirs.strides,
            theirs.tolist(),
        )
    assert x[:0].to(device).numpy().shape == (0, 6)


REFUSED = {
    "gradient": lambda x: x.requires_grad_().numpy(),
    "bfloat16": lambda x: x.bfloat16().numpy(),
    "conjugate": lambda x: x.cfloat().conj().numpy(),
    "growth": lambda x: (x.numpy(), x.resize_(100)),
    "dlpack": lambda x: np.from_dlpack(x.requires_grad_()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused_in_its_words(name, device):
    with pytest.raises((RuntimeError, TypeError, BufferError)) as expected:
        REFUSED[name](torch.ones(3))
    with pytest.raises(expected.type) as actual:
        REFUSED[name](torch.ones(3, device=device))
    assert str(actual.value).splitlines()[0] == str(expected.value).splitlines()[0]


def test_force_and_the_grad_modes(device):
    def program(place):
        x = torch.tensor([1j, 2]).to(place).requires_grad_()
        with torch.inference_mode():
            inferred = (x * 2).numpy(), x.numpy()
        with torch.no_grad():
            return inferred, x.numpy(), x.conj().numpy(force=True), np.asarray(x, np.complex128)

    both(program, device)


def test_python_functions_of_the_elements(device):
    def program(place):
        x = torch.arange(4.0).to(place) + 1
        before = x * 2
        assert x.apply_(lambda a: a * a) is x
        return before, x.map_(before, lambda a, b: a - b) + 1

    both(program, device)


def test_an_error_in_the_data_is_raised(device):
    with pytest.raises(IndexError):
        torch.ones(3, device=device)[torch.tensor([5])].numpy()


def test_work_is_deferred_again_once_the_array_is_gone(device):
    x = torch.ones(3, device=device)
    kept = x.numpy()[1:]
    unrelated = torch.ones(3, device=device) * 2
    assert (count("numpy"), count("SharedMemoryCut")) == (1, 0)
    shared = x + unrelated
    assert count("SharedMemoryCut") == 1
    del kept
    assert (x * shared * 2).tolist() == [6, 6, 6]
    assert (count("SharedMemoryCut"), count("ExecuteComputation")) == (1, 3)


def test_full_graph_names_the_array(device):
    x = torch.ones(3, device=device)
    array = x.numpy()
    with pytest.raises(RuntimeError, match=r"shares its memory with a NumPy array.*\.copy\(\)"):
        torch_kiln.compile(lambda: x * 2, full_graph=True)()
    assert array.sum() == 3


def test_a_packed_weight_does_not_go_stale(device):
    x, weight = integers(32, 64), integers(64, 64)
    my_x, my_weight = on(device, (x, weight))

    def multiply(times):
        for _ in range(times):
            assert_identical(my_x @ my_weight.T, x @ weight.T)

    multiply(6)
    assert count("PackedWeightReuse") > 0
    for each in (weight, my_weight):
        each.numpy()[3] += 2
    multiply(1)
    arrays = weight.numpy(), my_weight.numpy()
    for _ in range(2):
        multiply(30)
        for array in arrays:
            array[5] -= 1
    multiply(1)


def test_a_mask_is_read_as_the_array_has_left_it(device):
    def program(place):
        x, ids = torch.arange(4.0).to(place) * 2, torch.arange(4).to(place)
        array, picked = ids.numpy(), []
        for _ in range(3):
            picked.append(x[ids > 1])
            array += 1
        return picked

    both(program, device)


def _train(place, wrap, steps):
    torch.manual_seed(0)
    model = nn.Linear(4, 2).to(place)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    @wrap
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    weights, history = model.weight.detach().numpy(), []
    for _ in range(steps):
        step(torch.randn(8, 4).to(place))
        history.append(weights.copy())
        np.clip(weights, -0.2, 0.2, out=weights)
    return history


def test_an_array_of_the_weights_follows_replayed_updates_and_calls(device):
    assert_same(_train(device, lambda step: step, 16), _train("cpu", lambda step: step, 16))
    assert count("ReplayedUpdate") > 0
    assert_same(_train(device, pure, 8), _train("cpu", lambda step: step, 8))
    assert count("ReplayedCall") > 0


def test_a_call_that_uses_an_array_of_the_device_is_not_replayed(device):
    state = torch.zeros(2, device=device)
    array = state.numpy()

    def through_the_array(x):
        array[0] = 5
        result = x + state
        array[0] = 0
        return result

    for function, cause in (
        (through_the_array, "shares its"),
        (lambda x: x + x.numpy()[0], "numpy"),
    ):
        replayed = pure(function)
        with warned() as texts, replays(0):
            for step in range(WARM_UP + 3):
                x = torch.full((2,), float(step), device=device)
                assert_identical(replayed(x), function(x).cpu())
        assert cause in texts[0]


@pytest.mark.parametrize(
    "export",
    [lambda x: torch.from_numpy(x.numpy()), torch.from_dlpack, np.from_dlpack],
    ids=["tensor", "dlpack", "array"],
)
def test_an_argument_may_turn_out_to_share_what_the_call_writes(export, device):
    state = torch.zeros(3, device=device)

    @pure
    def advance(host):
        state.add_(1)
        return torch.as_tensor(host).to(device) * 2

    for _ in range(WARM_UP + 2):
        advance(torch.ones(2))
    assert count("ReplayedCall") > 0
    shared = export(state)[1:]
    with warned(), replays(0):
        for _ in range(WARM_UP + 2):
            assert_identical(advance(shared), state[1:].cpu() * 2)


def test_captures_read_and_write_shared_memory_at_the_call(device):
    def scaled(x, total):
        total.add_(x)
        return x * 2

    compiled = torch.compile(scaled, backend="kiln", fullgraph=True)
    x, total = torch.ones(3, device=device), torch.zeros(3, device=device)
    source, sums = x.numpy(), total.numpy()
    results = []
    for step in range(1, 4):
        source[:] = step
        results.append(compiled(x, total))
        assert sums[0] == step * (step + 1) / 2
    assert [each[0].item() for each in results] == [2, 4, 6]


@pytest.mark.parametrize("place", ["cpu", "kiln"])
def test_a_compiled_function_may_return_an_array(place):
    compiled = torch.compile(lambda x: (x * 2).numpy(), backend="kiln")
    assert compiled(torch.ones(2, device=place)).tolist() == [2, 2]


def test_another_threads_pending_work_runs_first(device):
    x, results = torch.ones(3, device=device), []
    torch_kiln.sync()

    def run(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    run(lambda: results.append(x * 2))
    array = x.numpy()
    array[:] = 5
    run(lambda: results.append(x.add_(1) * 2))
    assert array.tolist() == [6, 6, 6]
    array[:] = 0
    assert [each[0].item() for each in results] == [2, 12]


def test_libraries_take_kiln_tensors(device):
    from matplotlib.figure import Figure
    from scipy import special
    from sklearn import metrics

    def program(place):
        scores = torch.linspace(-1, 1, 8).to(place) * 2
        labels = (scores.abs() > 1).long()
        axes = Figure().subplots()
        (line,) = axes.plot(scores, labels)
        (losses,) = axes.plot([each.square() for each in scores])
        axes.figure.savefig(io.BytesIO(), format="raw", dpi=10)
        return (
            (line.get_xydata(), losses.get_xydata()),
            np.mean([each.square() for each in scores]),
            (np.exp(scores), np.ones(8) + scores.numpy(), scores * np.arange(8)),
            metrics.confusion_matrix(labels, scores > 0),
            special.softmax(scores),
        )

    both(program, device)


@pytest.mark.parametrize("choices", range(6))
def test_the_fuzzer_shares_memory_and_mixes_devices(choices, device):
    names = ("create", "lend", "binary", "through_array", "write", "beside_host", "draw_on_host")
    program = [(name, choices) for name in (*names, "through_array")]
    check_program(program, Bindings((3, 4, 5), choices), device)
    assert count("SharedMemoryCut") > 0
