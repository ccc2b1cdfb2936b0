"""Nothing here may compile after its warm-up, or get there by leaving the work to ATen."""

import copy
import gc
import random

import pytest
import torch
from torch import nn

import torch_kiln
from tests import models
from tests.support import assert_identical, assert_same, check, count, on, unfused
from torch_kiln import metrics, runtime

pytestmark = pytest.mark.usefixtures("empty_caches")


def assert_settled(*, also_plans=False, aten=frozenset()):
    """Since the counters were cleared."""
    assert count("KernelLaunch") > 0
    assert count("KernelCompile") == count("ShapeProbe") == 0
    assert unfused().keys() <= aten
    if also_plans:
        assert count("PlanBuild") == count("UncachedCompile") == 0


def settle(step, warm_up, trials, **options):
    for arguments in warm_up:
        step(arguments)
    metrics.clear_all()
    for arguments in trials:
        step(arguments)
    assert_settled(**options)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_random_batch_sizes_and_lengths(name, trains, device):
    case = models.CASES[name]
    model = case.model().train(trains)
    moved = copy.deepcopy(model).to(device)

    def loss_and_gradients(model, batch):
        with torch.set_grad_enabled(trains):
            loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, list(model.parameters())) if trains else ()

    def step(shape):
        batch = case.batch(*shape)
        actual = loss_and_gradients(moved, on(device, batch))
        assert_same(actual, loss_and_gradients(model, batch))

    draw = random.Random(0)
    # The model's own sizes are among the lengths: 4 heads of 12 or 16, and widths 48 and 64.
    shapes = [(draw.randint(1, 8), draw.randint(3, 70)) for _ in range(200)]
    settle(step, [(3, 17), (1, 17)], [*shapes, (4, 4), (8, 8), (2, 48), (2, 64), (4, 12)])
    assert count("UncachedCompile") == 0


def test_image_sizes(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)),
        *(nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
    )
    moved = copy.deepcopy(model).to(device)

    def gradients(model, images):
        return torch.autograd.grad(model(images).square().mean(), list(model.parameters()))

    def step(shape):
        images = torch.randn(shape[0], 3, *shape[1:])
        assert_same(gradients(moved, images.to(device)), gradients(model, images))

    draw = random.Random(0)
    shapes = [(draw.randint(2, 9), draw.randint(10, 40), draw.randint(10, 40)) for _ in range(40)]
    settle(step, [(2, 15, 17)], shapes)


def test_every_tail_and_sizes_that_are_equal_by_accident():
    def function(x, row, column):
        scaled = (x * row + column).t().tanh()
        return scaled.softmax(0), scaled.sum(1), (x - x.mean(1, keepdim=True)).amax(0)

    def step(shape):
        check(function, torch.randn(shape), torch.randn(shape[1]), torch.randn(shape[0], 1))

    shapes = [(rows, columns) for columns in range(2, 70) for rows in (2, 5, columns)]
    settle(step, [(3, 7)], shapes, aten=set())


@pytest.mark.parametrize("make_model", [models.gpt2, models.llama])
def test_decoding_with_a_growing_cache(make_model, device):
    model = make_model().eval()
    moved = copy.deepcopy(model).to(device)

    def step(sizes):
        prompt = models.text(1, sizes[0])["input_ids"]
        options = {"max_new_tokens": sizes[1], "min_new_tokens": sizes[1], "pad_token_id": 0}
        expected = model.generate(prompt, **options)
        assert_identical(moved.generate(prompt.to(device), **options), expected)

    settle(step, [(5, 4)], [(7, 100), (20, 30)], aten={"isin"})


def train_with(make_optimizer, make_scheduler, steps, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)).to(device, torch.float64)
    x, y = torch.randn(20, 6).double().to(device), torch.randint(3, (20,)).to(device)
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler(optimizer, steps)
    for step in range(steps):
        if step == 3:
            metrics.clear_all()
        temperature = 2 - step / (steps // 2) / 1.5 if step % 7 else 1
        nn.functional.cross_entropy(model(x) / temperature, y, label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.state_dict()


SCHEDULERS = {
    "one-cycle": lambda o, n: torch.optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=n + 1),
    "cosine": lambda o, n: torch.optim.lr_scheduler.CosineAnnealingLR(o, n // 2),
    "through 0 and 1": lambda o, _: torch.optim.lr_scheduler.LambdaLR(o, lambda n: (n % 3) / 2),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    "optimizer",
    [lambda p: torch.optim.SGD(p, lr=1.0, momentum=0.5), lambda p: torch.optim.AdamW(p, lr=0.01)],
    ids=["sgd", "adamw"],
)
def test_schedules(optimizer, scheduler, device):
    expected = train_with(optimizer, SCHEDULERS[scheduler], 60, "cpu")
    assert_same(train_with(optimizer, SCHEDULERS[scheduler], 60, device), expected)
    assert_settled(also_plans=True, aten={"addmm", "mm"})  # in float64


def test_ten_thousand_adamw_steps(device):
    betas = (0.9, 0.99)
    assert 1 - betas[1] ** 10_000 == 1

    def train(device):
        weights = torch.linspace(-1, 1, 21, dtype=torch.float64).to(device).requires_grad_()
        optimizer = torch.optim.AdamW([weights], lr=1e-4, betas=betas)
        for step in range(10_000):
            if step == 3:
                metrics.clear_all()
            weights.grad = weights.detach() - 5
            optimizer.step()
        return weights.detach()

    expected = train("cpu")
    assert_same(train(device), expected)
    assert_settled(also_plans=True, aten=set())


def test_scalars_that_pass_through_0_and_1_and_each_other():
    x, y = torch.randn(5, 9), torch.randn(5, 9)

    def step(scalars):
        a, b = scalars

        def function(x, y):
            mixed = torch.add(x * a, y, alpha=b).lerp(y, a).clamp(min=min(a, b), max=b)
            return mixed.masked_fill(x > a, b) + torch.full_like(x, a) / (b + 3)

        check(function, x, y)

    values = (0, 1, -1, 2, 0.0, 1.0, 0.5, 0.25)
    trials = [(a, b) for a in values for b in values]
    settle(step, [(0.3, 0.7)], trials, also_plans=True, aten=set())


def test_integers_that_change():
    table = torch.randn(40, 40)

    def step(at):
        def function(table):
            weights = table.clone().requires_grad_()
            result = weights[at] * weights[:, at + 1] + weights[at : at + 3].sum(0)
            table[at + 2] = result.detach() * torch.arange(at, at + 40, device=table.device)
            return table, torch.autograd.grad(result.sum(), weights)

        check(function, table)

    settle(step, [5], range(37), also_plans=True, aten=set())


def test_a_slice_that_grows():
    table = torch.randn(40, 7)
    settle(lambda end: check(lambda x: x[:end].exp().sum(0), table), [3], range(2, 41), aten=set())


def test_a_loop_of_any_length_needs_a_bounded_number_of_kernels():
    x = torch.randn(33)

    def step(iterations):
        def function(x):
            state = x
            for iteration in range(iterations):
                state = (state * 0.5 + x).tanh() + iteration / 1000
            return state

        check(function, x)

    settle(step, range(1, 61), random.Random(0).sample(range(61, 2000), 40), aten=set())


def test_new_lambdas_mutated_attributes_and_new_seeds(device):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.calls = 0
            self.history = []

        def forward(self, x, activation):
            self.calls += 1
            self.history.append(self.calls)
            noise = nn.functional.dropout(torch.ones_like(x), 0.5)
            return activation(self.linear(x)) / len(self.history), noise

    model, x = Restless(), torch.randn(50, 4)
    moved = copy.deepcopy(model).to(device)
    noises = set()

    def step(seed):
        torch.manual_seed(seed)
        with torch.no_grad():
            actual, noise = moved(x.to(device), lambda y: y.relu() * seed)
            assert_same(actual, model(x, lambda y: y.relu() * seed)[0])
        noises.add(str(noise.tolist()))

    settle(step, [100], range(30), also_plans=True)
    assert len(noises) == 31


def test_depth_costs_no_kernels(device):
    def kernels(layers):
        runtime.clear_cache()
        model, batch = models.gpt2(layers), models.text()
        expected = model(**batch).loss
        optimizer = torch.optim.AdamW(model.to(device).parameters())
        metrics.clear_all()
        loss = model(**on(device, batch)).loss
        loss.backward()
        optimizer.step()
        assert_same(loss, expected)
        assert not unfused()
        return count("KernelCompile")

    assert kernels(48) == kernels(4)


class Cycle:
    """Garbage that only the collector frees."""

    def __init__(self, payload):
        self.payload = payload
        self.itself = self


def test_the_collectors_timing_changes_no_graph(device):
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(3, 8)
    expected = (layer(x) * 2).tanh().detach()
    layer, x = layer.to(device), x.to(device)

    def run(collect):
        runtime.clear_cache()
        with torch_kiln.explain() as explanation, torch.no_grad():
            for step in range(600):
                if step == 300:
                    metrics.clear_all()
                hidden = Cycle(copy.deepcopy(layer)).payload(x)
                collect()
                result = Cycle(hidden * 2).payload.tanh()
                del hidden
                collect()
                torch_kiln.sync()
                assert_same(result, expected)
        assert_settled(also_plans=True)
        first = explanation.cuts[0].graph
        graphs = [(cut.graph - first, cut.operators) for cut in explanation.cuts]
        return graphs, runtime.get_num_cached_compilation_graph()

    draw = random.Random(0)
    threshold = gc.get_threshold()
    gc.freeze()
    try:
        gc.disable()
        never = run(lambda: None)
        assert run(lambda: draw.random() < 0.5 and gc.collect()) == never
        assert run(lambda: draw.random() < 0.98 and gc.collect()) == never
        gc.enable()
        gc.set_threshold(1)
        assert run(lambda: None) == never
    finally:
        gc.enable()
        gc.set_threshold(*threshold)
        gc.unfreeze()


def test_dropout_and_clipping_over_random_sizes(device):
    model = models.gpt2(dropout=0.1).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(shape):
        model(**on(device, models.text(*shape))).loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        clipped = nn.utils.get_total_norm(p.grad.cpu() for p in model.parameters())
        assert_same(norm.clamp(max=0.5), clipped)
        optimizer.zero_grad()

    settle(step, [(3, 9)] * 2, [(2 + iteration % 5, 10 + iteration) for iteration in range(20)])
