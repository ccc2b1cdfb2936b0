"""torch.compile(backend="kiln") against eager PyTorch."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_kiln
from tests import models
from tests.support import (
    assert_identical,
    assert_same,
    count,
    on,
    peak_bytes,
    run_python,
    run_script,
    unfused,
)
from torch_kiln.runtime import get_num_cached_compilation_graph as graph_count


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(params=["cpu", "kiln"])
def place(request, device):
    return torch.device(request.param)


def kiln(function, **options):
    return torch.compile(function, backend="kiln", **options)


def compare(function, place, *inputs, **options):
    """Results and arguments equal eager's, on the call that records and on a replay."""
    compiled = kiln(function, **options)
    for _ in range(2):
        expected, actual = on("cpu", inputs), on(place, inputs)
        assert_same((compiled(*actual), actual), (function(*expected), expected))
    return compiled


def test_it_needs_no_import_and_does_not_register_the_device():
    script = """if True:
        import sys, torch
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.GELU()
        )
        torch.compile(model, backend="kiln")(torch.randn(5, 4)).sum().backward()
        assert model[0].weight.grad.is_cpu
        assert sys.modules["torch_kiln"].metrics.counter_value("ExecuteComputation") == 2
        assert not hasattr(torch, "kiln")
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        assert torch.autograd.is_multithreading_enabled()
        """
    result = run_python("-c", script, KILN_GUARDS=1)
    assert result.returncode == 0, result.stderr


def test_a_replay_records_nothing_and_copies_no_input(place):
    compiled = kiln(lambda x, y: (x * y).sin().sum(0))
    x = torch.randn(1000, 100)
    moved = x.to(place)
    compiled(moved, moved)
    torch_kiln.metrics.clear_all()
    results = []
    assert peak_bytes(lambda: results.append(compiled(moved, moved))) < x.nbytes / 10
    assert (count("RecordedOp"), count("PlanBuild"), count("KernelLaunch")) == (0, 0, 1)
    assert results[0].device.type == place.type
    assert_same(results[0], (x * x).sin().sum(0), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("name", "where"), [("gpt2", "cpu"), ("bert", "kiln"), ("mlp", "cpu")])
def test_models_train(name, where):
    case = models.CASES[name]
    model, batches = case.model(), [case.batch() for _ in range(3)]

    def train(model, forward, device):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            torch_kiln.metrics.clear_all()
            forward(**on(device, batch))["loss"].backward()
            recorded = count("RecordedOp")
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict()), recorded

    moved = copy.deepcopy(model).to(where)
    actual, recorded = train(moved, kiln(moved), where)
    assert recorded < 10
    assert_same(actual, train(model, model, "cpu")[0], rtol=1e-4, atol=1e-5)


def test_buffers_are_updated_and_inference_sees_new_weights(place):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True))
    moved = copy.deepcopy(model).to(place)
    compiled = kiln(moved)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode) * 2:
        x = torch.randn(2, 2, 5, 5)
        with mode():
            assert_same(compiled(x.to(place)), model(x))
        for each in (model, moved):
            each[0].weight.data = each[0].weight.data + 0.1
    assert_same(dict(moved.state_dict()), dict(model.state_dict()))


def test_norms_stay_fused_and_have_eagers_gradients(place):
    norms = nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval(), nn.InstanceNorm1d(3, affine=True)
    model, x = nn.Sequential(norms[0], nn.Tanh(), *norms[1:]), torch.randn(4, 3, 5)
    moved = copy.deepcopy(model).to(place)
    kiln(moved)(x.to(place)).sin().sum().backward()
    assert unfused() == {}
    model(x).sin().sum().backward()
    assert_same(moved[0].weight.grad, model[0].weight.grad)
    assert_same(dict(moved.state_dict()), dict(model.state_dict()))


def graph_break(x):
    y = x.sin()
    if y.sum().item() > -100:
        y = y * 2
    return y.cos()


def mutations(x):
    x[1:, 1:] = x[:-1, :-1] + 1
    x.mul_(2)
    return x.sum(0)


def factories_and_constants(x):
    constant = torch.tensor([1.0, 2.0, 3.0], device=x.device)
    return x + constant + torch.arange(3, device=x.device), constant, torch.ones(2), 7, None


def absolute_offsets(x):
    return x[1:].as_strided((2,), (1,), 1) * 2, (x + 1).as_strided((2,), (2,), 1)


def needs_real_values(x):
    return torch.linalg.cholesky(x @ x.T + torch.eye(3, device=x.device)).sum(0) * 2


def complex_views(x):
    z = torch.complex(x, x + 1).conj()
    return z, z * 2, z.imag


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        graph_break,
        mutations,
        factories_and_constants,
        absolute_offsets,
        needs_real_values,
        complex_views,
        lambda x: (x[:0] * 2, x.new_empty(0), x.T),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1,
    ],
)
def test_functions(function, place, has_gradient):
    weight = torch.ones((), requires_grad=has_gradient)
    compare(lambda x, weight: (function(x), weight * 2), place, torch.randn(3, 3), weight)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_outputs_keep_their_aliasing(place, has_gradient):
    def function(x):
        y = x * 2
        return x, x[1], y, y, y.T

    compiled = kiln(function)
    for start in (0, 2):
        whole = torch.arange(12.0).view(4, 3).to(place).requires_grad_(has_gradient)
        x = whole[start : start + 2]
        same, row, y, again, transposed = compiled(x)
        assert same is x
        assert again is y
        with torch.no_grad():
            row.zero_()
            transposed.fill_(5)
        assert whole[start + 1].tolist() == [0, 0, 0]
        assert y.tolist() == [[5] * 3] * 2


def test_inputs_that_come_to_overlap(place):
    def shift(target, source):
        target.copy_(source * 2)

    compiled = kiln(shift)
    compiled(torch.zeros(99, device=place), torch.zeros(99, device=place))
    x = torch.arange(100.0)
    moved = x.to(place, copy=True)
    compiled(moved[1:], moved[:-1])
    shift(x[1:], x[:-1])
    assert_identical(moved, x)


def test_a_write_is_noticed_by_autograd(place):
    x = torch.ones(3, device=place)
    compiled = kiln(lambda x: x.add_(1).sum())
    compiled(x)
    loss = (x * torch.ones(3, device=place, requires_grad=True)).sum()
    compiled(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimizer(place, foreach):
    def train(device, wrap):
        weights = [nn.Parameter(torch.linspace(-1, 1, size).to(device)) for size in (5, 8)]
        optimizer = torch.optim.AdamW(weights, 0.1, foreach=foreach)
        step = wrap(optimizer.step)
        for _ in range(4):
            torch_kiln.metrics.clear_all()
            sum(weight.exp().sum() for weight in weights).backward()
            step()
            optimizer.zero_grad()
        return weights, count("UncachedCompile"), count("KernelLaunch")

    actual, new_graphs, launches = train(place, kiln)
    assert new_graphs == 0 < launches
    assert_same(actual, train("cpu", lambda step: step)[0])


def test_autocast(place):
    def run(device, wrap):
        layer = copy.deepcopy(model).to(device)
        with torch.autocast(device.type, torch.bfloat16):
            y = wrap(layer)(x.to(device))
        y.float().square().sum().backward()
        return y, layer[0].weight.grad

    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(4, 8)
    expected = run(torch.device("cpu"), lambda layer: layer)
    assert_same(run(place, kiln), expected, rtol=0.02, atol=0.02)


def test_a_plain_compile_works_on_kiln_tensors(device):
    x = torch.randn(5, requires_grad=True)
    moved = on(device, x)
    torch.compile(lambda x: x.sin() * 2)(moved).sum().backward()
    assert_same(moved.grad, x.cos() * 2)
    assert_same(torch.compile(lambda: torch.ones(2, device="kiln") + 1)(), torch.full((2,), 2.0))


@pytest.mark.usefixtures("empty_caches")
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_new_size_builds_a_plan_and_compiles_nothing(place, has_gradient):
    def function(x, shift):
        return (x.flatten() + shift).view(x.shape[0], -1).softmax(1) * x.shape[0]

    compiled = kiln(function, dynamic=True)
    for rows, shift in ((3, 2), (17, 5), (40, 7), (17, 5)):
        x = torch.randn(rows, 50, requires_grad=has_gradient)
        moved, graphs = on(place, x), graph_count()
        torch_kiln.metrics.clear_all()
        assert_same(compiled(moved, shift), function(x, shift))
        if rows == 40:
            assert (count("PlanBuild"), count("KernelCompile"), graph_count()) == (1, 0, graphs)
    assert (count("RecordedOp"), count("PlanBuild")) == (0, 0)


def test_a_float_argument_may_change(place):
    compiled, x = kiln(lambda x, rate: x * rate + 1), torch.randn(4)
    for rate in (0.5, 0.25, 0.0, 3.0):
        assert_same(compiled(x.to(place), rate), x * rate + 1)


@pytest.mark.parametrize(
    "wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)]
)
def test_each_replay_draws_new_numbers_reproducibly(place, wrap):
    compiled = kiln(lambda x: wrap(lambda x: nn.functional.dropout(x) * 1, x))

    def draw():
        x = torch.ones(300, device=place, requires_grad=True)
        y = compiled(x)
        y.sum().backward()
        assert_identical(x.grad, y.cpu())
        return y.tolist()

    torch.manual_seed(5)
    first = [draw() for _ in range(3)]
    assert len({tuple(each) for each in first}) == 3
    torch.manual_seed(5)
    assert [draw() for _ in range(3)] == first


log = []


@torch.library.custom_op("kiln_backend_test::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    log.append(x.sum().item())
    return x + len(log)


@torch.library.custom_op("kiln_backend_test::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


note.register_fake(torch.empty_like)
note.register_effect(torch._library.effects.EffectType.ORDERED)


def test_custom_operators_and_their_effects_run_in_order(place):
    def function(x):
        y = x.exp().log().round()
        note(y)
        double(y)
        return note(y + 1) * 2, note(x).sum()

    compiled = kiln(function, fullgraph=True)
    for _ in range(2):
        log.clear()
        x = torch.tensor([1.0, 2.0])
        assert_same(compiled(x.to(place)), (torch.tensor([10.0, 14.0]), torch.tensor(9.0)))
        assert log == [3, 8, 3]
    assert count("KernelLaunch") > 0


def test_sizes_and_numbers_that_depend_on_data(place):
    def function(x):
        positive = x[x > 0].exp()
        return positive.sum() * (x > 1).sum().item(), x.nonzero() + 1, positive

    compiled = kiln(function, fullgraph=True)
    for _ in range(3):
        x = torch.randn(20)
        assert_same(compiled(x.to(place)), function(x))


def test_an_error_in_the_data_leaves_the_inputs_and_the_next_call_alone(place):
    def function(table, rows, total):
        total.add_(table[rows].sum())
        return table[rows] * 2

    compiled, table = kiln(function), torch.arange(4.0, device=place)
    total = torch.zeros((), device=place)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(table, torch.tensor([1, 9], device=place), total)
    assert compiled(table, torch.tensor([1, 2], device=place), total).tolist() == [2, 4]
    assert total == 3


def test_saved_activations_are_freed_as_backward_proceeds(place):
    width, depth = 256, 8
    # ATen runs these, so no copy in another layout adds to the count.
    model = nn.Sequential(*(nn.Conv3d(2, 2, 1) for _ in range(depth))).to(place)
    compiled, x = kiln(model), torch.randn(64, 2, 1, 1, width, device=place)
    compiled(x).sum().backward()
    loss = compiled(x).sum()
    # Each activation's gradient reuses the memory of a saved activation.
    assert peak_bytes(loss.backward) < 2.5 * x.nbytes


def test_threads_replay_one_capture(place):
    compiled, results = kiln(lambda x: (x @ x).sin()), {}
    compiled(torch.ones(8, 8, device=place))

    def work(number):
        x = torch.full((8, 8), float(number), device=place)
        results[number] = [compiled(x).cpu() for _ in range(50)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(3):
        assert_same(results[number], [torch.full((8, 8), 8.0 * number**2).sin()] * 50)


def test_explain_and_full_graph_regions_see_replays(device):
    compiled, x = kiln(lambda x: x.sin() + 1), torch.ones(3, device=device)
    torch_kiln.sync()
    with torch_kiln.explain() as explanation:
        compiled(x)
        with torch_kiln.compile(full_graph=True):
            y = compiled(x * 2) * 3
    assert [cut.operators for cut in explanation.cuts] == [2, 4]
    assert "test_backend.py" in explanation.cuts[0].line
    assert_same(y, (torch.full((3,), 2.0).sin() + 1) * 3)


COUNTING = """
    from torch_kiln import metrics, runtime
    runtime.initialize_cache({folder!r})
    if {way!r} == "device":
        run = lambda function: function(x.to(torch_kiln.device())).cpu()
    else:
        run = lambda function: torch.compile(function, backend="kiln")(x)
    x = torch.arange(5.0)
    first, second = lambda x: x.sin() * 2, lambda x: x.cos() + x
    for function, graphs in ((first, 1), (first, 1), (second, 2), (first, 2)):
        torch.testing.assert_close(run(function), function(x))
        assert runtime.get_num_cached_compilation_graph() == graphs
    print(metrics.counter_value("KernelCompile"), metrics.counter_value("PersistentCacheHit"))
    runtime.clear_cache()
    run(first)
    assert runtime.get_num_cached_compilation_graph() == 1
"""


@pytest.mark.parametrize("has_disk", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("way", ["device", "backend"])
def test_the_count_of_cached_graphs(way, has_disk, tmp_path):
    script = COUNTING.format(way=way, folder=str(tmp_path) if has_disk else None)
    first, second = (run_script(script).stdout.split() for _ in range(2))
    assert first == ["2", "None"]
    assert second == (["None", "2"] if has_disk else first)


@pytest.mark.usefixtures("empty_caches")
def test_the_device_and_the_backend_share_kernels(device):
    def function(x):
        return x.tanh() * x

    function(torch.ones(9).to(device)).cpu()
    kiln(function)(torch.ones(30))
    assert (count("KernelCompile"), count("KernelLaunch")) == (1, 2)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_new_sizes_record_only_the_operators_that_depend_on_them(place, has_gradient):
    def block(token):
        first, second = (token * 2).sin().chunk(2, dim=1)
        mixed = torch.cat([second.cos(), -first], 1)
        mixed[:, 0] += 1
        return (mixed @ mixed.t() @ mixed).tanh().t().contiguous().t()

    def decode(token, cache, total):
        for _ in range(3):
            token = block(token)
            total.add_(token.detach().sum())
            token = (token @ cache.t()).softmax(1) @ cache + token
        return token

    compiled = kiln(decode)
    recorded = []
    for length in range(5, 13):
        token, cache = torch.randn(2, 4, requires_grad=has_gradient), torch.randn(length, 4)
        expected, actual = (on(each, (token, cache, torch.ones(()))) for each in ("cpu", place))
        before = count("RecordedOp")
        results = decode(*expected), compiled(*actual)
        recorded.append(count("RecordedOp") - before)
        assert_same((results[1], actual[2]), (results[0], expected[2]), rtol=1e-4, atol=1e-5)
        if has_gradient:
            for result in results:
                result.sum().backward()
            assert_same(actual[0].grad, expected[0].grad, rtol=1e-3, atol=1e-4)
    assert recorded[-1] < recorded[2] / 2


def test_new_sizes_draw_the_same_numbers_however_they_are_captured(place):
    def noisy(token, cache):
        for _ in range(5):
            token = (token + torch.rand_like(token)).sin()
        return nn.functional.dropout(cache).sum(0) + token

    def draw(compiled, length):
        torch.manual_seed(length)
        return compiled(torch.ones(4, device=place), torch.ones(length, 4, device=place)).cpu()

    compiled = kiln(noisy)
    late = [draw(compiled, length) for length in range(5, 13)][-1]
    torch.compiler.reset()
    assert_identical(draw(kiln(noisy), 12), late)
