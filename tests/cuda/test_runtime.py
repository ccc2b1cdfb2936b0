import gc
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_kiln
from tests import models
from tests.cuda.support import gpu_count, growing
from tests.support import (
    assert_same,
    check,
    count,
    counts,
    fusion,
    on,
    run_python,
    run_script,
    snippets,
)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 16)
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 5))

    def forward(self, ids, labels):
        return functional.cross_entropy(self.layers(self.table(ids)), labels)


def trainer(device, wrap=lambda step: step, **options):
    torch.manual_seed(1)
    model = Classifier().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5, **options)

    def step(ids, labels):
        optimizer.zero_grad()
        loss = model(ids, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, wrap(step)


def batch(device, seed=0, largest=19):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(20, (8,), generator=generator)
    ids[3] = largest
    return on(device, (ids, torch.randint(5, (8,), generator=generator)))


def pure(step):
    return torch_kiln.compile(step, is_fn_pure=True)


def test_tensors_are_in_pytorchs_allocator(device):
    torch.cuda.init()
    torch_kiln.sync(wait=True)
    before = torch.cuda.memory_allocated()
    x = torch.ones(2**18).to(device)
    assert torch.cuda.memory_allocated() - before == x.nbytes
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated()
    del x
    assert torch.cuda.memory_allocated() == before


def test_only_a_read_waits(device):
    _, step = trainer(device)
    batches = [batch(device, seed) for seed in range(5)]
    step(*batches[0]).item()
    with growing(waits=0):
        losses = [step(*each) for each in batches[1:]]
        torch_kiln.sync()
    assert gpu_count("pending") > 0
    _, eager = trainer("cpu")
    assert_same(losses, [eager(*batch("cpu", seed)) for seed in range(5)][1:])
    assert gpu_count("pending") == 0


@pytest.mark.parametrize(
    "wait",
    [lambda: torch_kiln.sync(wait=True), torch_kiln.wait_device_ops, torch.accelerator.synchronize],
)
def test_waiting(wait, device):
    x = torch.ones(3, device=device) + 1
    torch_kiln.sync()
    assert gpu_count("pending") > 0
    wait()
    assert gpu_count("pending") == 0
    assert x.tolist() == [2, 2, 2]


def test_work_follows_the_current_stream(device):
    x = torch.ones(100).to(device)
    torch_kiln.sync(wait=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        x.mul_(3)
        torch_kiln.sync()
        assert gpu_count("pending") == 0  # of the default stream
    x.add_(1)
    torch_kiln.sync()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert x.cpu().unique().tolist() == [4]


@pytest.mark.parametrize("options", [{}, {"fused": True}])
@pytest.mark.parametrize("wrap", [lambda step: step, pure])
def test_a_bad_index_raises_at_the_next_read_and_keeps_the_weights(wrap, options, device):
    model, step = trainer(device, wrap, **options)
    eager_model, eager = trainer("cpu", **options)
    for seed in range(8):
        last_good = step(*batch(device, seed))
        expected = eager(*batch("cpu", seed))
    lost = [step(*batch(device, largest=20)), step(*batch(device))]
    with pytest.raises(IndexError, match="aten::embedding"):
        last_good.item()
    assert_same(last_good, expected)
    for each in lost:
        with pytest.raises(IndexError, match="aten::embedding"):
            each.item()
    assert_same(model.state_dict(), eager_model.state_dict())
    for seed in range(3):
        assert_same(step(*batch(device, seed)), eager(*batch("cpu", seed)))


def test_a_failed_first_step_can_be_repeated(device):
    (_, step), (_, eager) = trainer(device), trainer("cpu")
    with pytest.raises(IndexError):
        step(*batch(device, largest=-1)).item()
    for seed in range(3):
        assert_same(step(*batch(device, seed)), eager(*batch("cpu", seed)))


def test_results_before_the_failure_survive_and_later_ones_raise(device):
    x, bad = on(device, (torch.arange(4.0), torch.tensor([7])))
    earlier = x.outer(x) @ x
    picked = earlier[bad]
    torch_kiln.sync()
    pending = picked + 1
    uploaded = torch.ones(2).to(device)
    with pytest.raises(IndexError):
        x.cpu()
    assert (earlier.tolist(), uploaded.tolist()) == ([0, 14, 28, 42], [1, 1])
    for use in (pending.cpu, picked.cpu, picked.neg):
        with pytest.raises(IndexError):
            use()
    assert picked.fill_(3).tolist() == [3]


def test_aten_never_gets_the_garbage_of_a_failure(device):
    x, bad = on(device, (torch.arange(4), torch.tensor([7])))
    kept = torch.zeros(2, 2).to(device)
    taken = x.take(x[bad] + 100)
    kept.addmm_(torch.ones_like(kept), torch.ones_like(kept))
    with pytest.raises(IndexError, match="aten::index"):
        taken.cpu()
    assert kept.count_nonzero().item() == 0


BAD_CALLS = {
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put(i, x[0, :1]),
    "index": lambda x, i: x[:, i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 1.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "mean"),
    "embedding": lambda x, i: functional.embedding(i, x),
    "embedding_bag": lambda x, i: functional.embedding_bag(i[None], x),
    "nll_loss": lambda x, i: functional.nll_loss(x[:1], i),
    "nll_loss2d": lambda x, i: functional.nll_loss(x[:1, :, None, None], i[None, None]),
    "multi_margin_loss": lambda x, i: functional.multi_margin_loss(x[:1], i),
}


@pytest.mark.parametrize("fuses", [True, False])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_no_bad_index_ends_the_context(name, fuses, device):
    x = torch.randn(3, 4)
    with fusion(fuses):
        for index in (50, -50):
            with pytest.raises(
                (IndexError, RuntimeError), match=r"out of .*(range|bounds)|valid range"
            ):
                BAD_CALLS[name](*on(device, (x, torch.tensor([index])))).cpu()
        torch_kiln.metrics.clear_all()
        check(BAD_CALLS[name], x, torch.tensor([2]))
    assert counts("host::") == {}


def test_the_emulator_would_notice_an_assert():
    source = "x = torch.ones(3, device='cuda'); x.take(torch.tensor([5]).cuda())"
    assert "device-side assert" in run_python("-c", f"import torch; {source}").stderr


def test_an_assertion_keeps_its_message(device):
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        torch.tensor([1.0, -1.0]).to(device).multinomial(1).item()


def test_a_thread_whose_work_was_cancelled_learns_of_it(device):
    x, bad = on(device, (torch.ones(4), torch.tensor([7])))
    turns, errors = threading.Barrier(2), []

    def work():
        x.mul_(2)
        torch_kiln.sync()
        turns.wait()
        turns.wait()
        try:
            x.neg()
        except IndexError as error:
            errors.append(error)

    picked = x[bad]
    torch_kiln.sync()
    thread = threading.Thread(target=work)
    thread.start()
    turns.wait()
    with pytest.raises(IndexError):
        picked.cpu()
    turns.wait()
    thread.join()
    assert (len(errors), x.tolist()) == (1, [1] * 4)


def test_a_program_that_never_reads_still_learns_which_check_failed(device):
    x, bad, good = on(device, (torch.ones(4), torch.tensor([7]), torch.tensor([1])))
    _ = x.gather(0, bad)
    for _ in range(1100):
        torch_kiln.sync()
        _ = x[good]
    with pytest.raises(RuntimeError, match="aten::gather"):
        torch_kiln.sync(wait=True)


def test_an_error_that_is_never_read_is_printed_at_exit():
    source = "d = torch_kiln.device(); y = torch.ones(2).to(d)[torch.tensor([5]).to(d)]"
    assert "out of range in aten::index" in run_script(source).stderr


def test_a_replayed_step_is_one_cuda_graph(device):
    (model, step), (eager_model, eager) = trainer(device, pure), trainer("cpu")
    batches = [batch(device, seed) for seed in range(14)]
    losses = [step(*each) for each in batches[:10]]
    with growing(graph_launches=4, launches=0, captures=0, waits=0, **{"aten::mm": 0}):
        losses += [step(*each) for each in batches[10:]]
    assert_same(losses, [eager(*batch("cpu", seed)) for seed in range(14)])
    assert_same(model.state_dict(), eager_model.state_dict())


def test_the_manuals_example(capsys):
    (source,) = snippets("docs/cuda.md")
    exec(source, {})
    assert float(capsys.readouterr().out) > 0
    assert count("LaunchGraphRun") > 0


def test_a_graph_takes_new_tensors_scalars_and_random_numbers(device):
    weight = torch.randn(6, 6)

    def function(weight, x, scale):
        product = x @ weight
        x.add_(1)
        return product, (product * scale).tanh() @ weight, torch.rand_like(x)

    replayed, own_weight, kept = pure(function), weight.to(device), []
    for turn in range(14):
        x = torch.randn(3, 6)
        own = x.to(device)
        kept.append(
            (replayed(own_weight, own, 1 + turn / 8), own, function(weight, x, 1 + turn / 8), x)
        )
    for actual, own, expected, x in kept:
        assert_same((actual[:2], own), (expected[:2], x))
    assert len({actual[2].sum().item() for actual, *_ in kept}) == len(kept)
    assert count("LaunchGraphRun") >= 8
    assert count("LaunchGraphCapture") <= 2


def test_a_matmuls_changing_scalar_is_not_frozen(device):
    def function(x, alpha):
        return torch.addmm(x, x, x, alpha=alpha).relu()

    replayed, x = pure(function), torch.randn(4, 4)
    for turn in range(20):
        assert_same(replayed(x.to(device), 0.5 + turn), function(x, 0.5 + turn))
    assert count("ReplayedCall") > 12 > count("LaunchGraphCapture")


def test_graphs_share_memory_and_give_it_back(device):
    def reserved():
        torch.accelerator.empty_cache()
        return torch.cuda.memory_reserved()

    x = torch.ones(600, 600).to(device)
    functions = [pure(lambda x, n=n: (x @ x)[n, :3] + 1) for n in range(3)]
    growth, before = [], reserved()
    for function in functions:
        assert [function(x).tolist() for _ in range(6)] == [[601] * 3] * 6
        growth.append(reserved() - before)
    assert count("LaunchGraphCapture") == 3
    assert growth[0] == growth[2] > 0
    del functions, function
    gc.collect()
    assert reserved() <= before


def test_running_out_of_memory_loses_nothing(device):
    x = torch.ones(4).to(device)
    huge = x.new_ones(2**32) * x.sum()
    with pytest.raises(torch.OutOfMemoryError):
        huge[0].item()
    assert (x + 1).tolist() == [2] * 4


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "mlp"])
def test_models_train_as_on_the_cpu(name, device):
    def train(device, wrap):
        torch.manual_seed(0)
        case = models.CASES[name]
        model = case.model().to(device)
        # Or else GPT-2 logs a warning, which is not pure.
        model.loss_type = "ForCausalLM"
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

        @wrap
        def step(inputs):
            optimizer.zero_grad()
            loss = model(**inputs)["loss"]
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(inputs) for inputs in on(device, [case.batch(2) for _ in range(8)])]

    assert_same(train(device, pure), train("cpu", lambda step: step), rtol=1e-4, atol=1e-4)
    assert count("LaunchGraphRun") > 0
    assert counts("host::") == {}


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 1}])
def test_generation(options, device):
    model, ids = models.llama().eval(), torch.randint(1, 200, (2, 5))
    expected = model.generate(ids, max_new_tokens=12, **options)
    torch_kiln.replay_generation(model.to(device))
    assert_same(model.generate(ids.to(device), max_new_tokens=12, **options), expected)
    assert count("LaunchGraphRun") > 4
    assert counts("host::") == {}


def test_recurrent_layers_and_scan(device):
    lstm, x = nn.LSTM(5, 6), torch.randn(4, 3, 5)
    expected = lstm(x)[0]
    assert_same(lstm.to(device)(x.to(device))[0], expected)
    check(lambda x: torch_kiln.scan(lambda c, y: (c * y + 1, c.sum()), x[0], x), x)
    assert counts("host::") == {}


def test_cpu_tensors_are_still_compiled_for_the_cpu():
    x = torch.randn(5)
    with growing(launches=0):
        assert_same(torch.compile(lambda x: x.cos() * 2, backend="kiln")(x), x.cos() * 2)
    assert count("KernelLaunch") == 1


def test_an_operator_without_a_cuda_kernel_runs_on_the_host(device):
    check(lambda x: torch.histogram(x, 4)[0], torch.randn(30))
    assert list(counts("host::")) == ["histogram"]


def test_the_host_cannot_share_the_memory(device):
    x = torch.ones(2).to(device)
    for share in (x.numpy, x.share_memory_, x.__dlpack__):
        with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
            share()
    assert x.numpy(force=True).tolist() == [1, 1]


def test_the_report_is_the_cpus(device):
    x = torch.ones(4, 4).to(device)
    with torch_kiln.explain() as explanation:
        (x @ x).relu().sum().item()
    assert [cost.name for cost in explanation.unfused] == ["aten::mm"]
    assert "PyTorch's own kernel" in str(explanation)
