"""Plan templates serve a graph at new sizes. KILN_VERIFY compares such plans with fresh ones."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_kiln
from tests import models
from tests.fuzz.__main__ import check as check_program
from tests.fuzz.instructions import INSTRUCTIONS
from tests.fuzz.machine import Bindings
from tests.support import (
    EXACT,
    assert_same,
    check,
    count,
    fusion,
    integers,
    on,
    with_gradients,
)
from torch_kiln import metrics, runtime

pytestmark = pytest.mark.usefixtures("empty_caches")


def reuses(step, cases):
    """For each case, which must need new plans, whether all of them were reused."""
    reused = []
    for case in cases:
        metrics.clear_all()
        step(case)
        assert count("PlanBuild") > 0
        reused.append(count("PlanReuse") == count("PlanBuild"))
    return reused


def matrices(function):
    return lambda shape: check(function, integers(*shape))


def test_the_third_size_is_the_first_to_reuse():
    step = matrices(lambda x: (x @ x.T + 1).softmax(1).mean(0))
    assert reuses(step, [(3, 5), (4, 7), (9, 2), (6, 6), (300, 40)]) == [0, 0, 1, 1, 1]


def test_plans_without_fusion_are_kept_apart():
    step = matrices(lambda x: (x * 2).sum(1))
    assert reuses(step, [(3, 5), (4, 7), (9, 2)]) == [0, 0, 1]
    with fusion(False):
        assert reuses(step, [(5, 4), (6, 8)]) == [0, 1]
        assert count("KernelLaunch") == 0


def test_clearing_the_caches_forgets_the_steps():
    step = matrices(lambda x: x + 1)
    assert reuses(step, [(2,), (3,), (4,)]) == [0, 0, 1]
    runtime.clear_cache()
    assert reuses(step, [(5,), (6,), (7,)]) == [0, 0, 1]


def test_a_size_that_changes_late_costs_one_planning():
    step = matrices(lambda x: x - x.amax(1, keepdim=True))
    assert reuses(step, [(3, 5), (4, 5), (6, 5), (7, 9), (8, 11)]) == [0, 0, 1, 0, 1]


def test_sizes_that_were_equal_by_accident_may_part():
    step = matrices(lambda x: x.T.contiguous() * x.sum(1))
    assert reuses(step, [(3, 3), (4, 4), (5, 5), (6, 7), (9, 8), (2, 2)]) == [0, 0, 1, 0, 1, 1]


def test_sizes_of_one_and_zero_have_steps_of_their_own():
    step = matrices(lambda x: (x * 2).sum(1) + 1)
    assert reuses(step, [(3, 5), (4, 7), (5, 1), (6, 0)]) == [0, 0, 0, 0]
    reuses(step, [(8, 9), (9, 1), (2, 0)])
    assert reuses(step, [(7, 1), (7, 3), (7, 0), (11, 1)]) == [1, 1, 1, 1]


def test_only_a_few_paths_through_the_passes_are_kept():
    step = matrices(lambda x: (x + 1).sum((0, 2)))

    def shapes(size):
        return [
            (size, size + 1, size + 2),
            *((1, size, size + 1), (size, 1, size + 1), (size, size + 1, 1), (1, 1, size)),
        ]

    reuses(step, shapes(2) + shapes(5))
    assert reuses(step, shapes(8)) == [0] * 5
    assert reuses(step, shapes(11)[1:]) == [1] * 4


def test_strides_that_change_their_order_change_the_loops(device):
    def step(case):
        rows, is_transposed = case
        x = integers(rows + 3, rows).T if is_transposed else integers(rows, rows + 3)
        assert_same(x.to(device).sum(1), x.sum(1), **EXACT)

    cases = [(2, False), (4, True), (6, False), (8, True), (10, False), (12, True)]
    assert reuses(step, cases) == [0, 0, 0, 1, 1, 1]


def test_loops_line_up_only_where_the_sizes_divide():
    def step(shape):
        rows, columns, other = shape
        check(
            lambda x, y, z: (x + y).view(-1, other) * z,
            *(integers(rows, columns), integers(columns), integers(other)),
            **EXACT,
        )
        launches.append(count("KernelLaunch"))

    launches = []
    cases = [(5, 6, 3), (7, 8, 4), (3, 10, 5), (6, 10, 4), (9, 14, 6), (4, 9, 3)]
    assert reuses(step, cases) == [0, 0, 1, 0, 1, 1]
    assert launches == [1, 1, 1, 2, 2, 1]


def test_views_fuse_only_while_their_offsets_agree():
    def step(case):
        size, written, read = case

        def function(x):
            x[written : written + size] += 1
            return x[read : read + size] * 2, x

        check(function, integers(size + 9), **EXACT)
        launches.append(count("KernelLaunch"))

    launches = []
    cases = [(20, 1, 1), (21, 2, 2), (22, 3, 3), (23, 3, 4), (24, 5, 5), (25, 2, 0)]
    assert reuses(step, cases) == [0, 0, 1, 0, 1, 1]
    assert launches == [1, 1, 1, 2, 1, 2]


def test_a_store_that_no_longer_covers_its_buffer_keeps_the_one_before():
    def step(case):
        size, end = case

        def function(x):
            y = x * 2
            y[:end] = x[:end].flip(0)
            return y.flip(0)

        check(function, integers(size), **EXACT)

    cases = [(4, 4), (5, 5), (6, 6), (7, 3), (9, 4), (8, 8), (10, 10)]
    assert reuses(step, cases) == [0, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.triu(x.shape[0] - 5),
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: torch.cat([x, x * 2, x], 1),
        lambda x: x[x.argmax(1) % x.shape[0]],
        lambda x: F.cross_entropy(x, x.argmin(1), ignore_index=x.shape[0] % 3),
    ],
    ids=["triu", "layer_norm", "cat", "index", "cross_entropy"],
)
def test_numbers_that_follow_the_sizes_are_new(function):
    def step(shape):
        check(with_gradients(function), torch.randn(shape, requires_grad=True))

    reuses(step, [(3, 7), (4, 9), (8, 5)])
    assert all(reuses(step, [(6, 13), (11, 4), (7, 10)]))


def test_a_convolutions_stride_and_padding_are_never_stale():
    def step(case):
        side, stride, padding = case
        function = with_gradients(lambda x, w: F.conv2d(x, w, None, stride, padding).relu())
        check(function, integers(2, 3, side, side, grad=True), integers(4, 3, 3, 3, grad=True))

    reuses(step, [(9, 1, 0), (11, 2, 1), (12, 1, 1)])
    cases = [(13, 1, 2), (14, 1, 2), (15, 3, 2), (16, 3, 2)]
    assert reuses(step, cases) == [0, 1, 0, 1]


def test_upsampling_reuses_its_steps_at_any_ratio():
    def step(case):
        side, other = case

        def function(x, w):
            return F.conv2d(F.interpolate(F.conv2d(x, w), size=other), w)

        check(function, integers(2, 3, side + 2, side + 2), integers(3, 3, 3, 3), **EXACT)

    reuses(step, [(5, 10), (7, 21), (9, 18)])
    assert reuses(step, [(11, 22), (13, 17), (15, 30)]) == [1, 1, 1]


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_training_at_random_shapes(name, device):
    case = models.CASES[name]
    model = case.model()
    moved = copy.deepcopy(model).to(device)

    def gradients(model, batch):
        return torch.autograd.grad(model(**batch).loss, list(model.parameters()))

    def step(shape):
        batch = case.batch(*shape)
        assert_same(gradients(moved, on(device, batch)), gradients(model, batch))

    reuses(step, [(3, 17), (5, 19), (7, 23)])
    assert all(reuses(step, [(2, 9), (6, 31), (4, 70), (8, 5)]))


def test_training_at_new_image_sizes(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, stride=2), nn.AvgPool2d(2)),
    )
    moved = copy.deepcopy(model).to(device)

    def gradients(model, images):
        return torch.autograd.grad(model(images).square().mean(), list(model.parameters()))

    def step(shape):
        images = torch.randn(shape[0], 3, *shape[1:])
        assert_same(gradients(moved, images.to(device)), gradients(model, images))

    reuses(step, [(2, 28, 36), (5, 44, 60), (7, 52, 68)])
    assert all(reuses(step, [(3, 36, 44), (4, 60, 28)]))


@torch.no_grad()
def test_decoding_with_a_growing_cache(device):
    model = models.CASES["llama"].model().eval()
    runs = {"cpu": [model, None], device: [copy.deepcopy(model).to(device), None]}

    def step(length):
        ids = torch.randint(10, (1, length))
        logits = []
        for place, run in runs.items():
            output = run[0](input_ids=ids.to(place), past_key_values=run[1], use_cache=True)
            run[1] = output.past_key_values
            logits.append(output.logits)
        assert_same(logits[1], logits[0])

    reuses(step, [5, 1, 1, 1])
    assert all(reuses(step, [1] * 60))


def test_the_backends_replays_reuse_too():
    def function(x):
        return (x + 1).softmax(1) @ x.T

    compiled = torch.compile(function, backend="kiln", dynamic=True)

    def step(shape):
        x = torch.randn(shape)
        assert_same(compiled(x), function(x))

    assert reuses(step, [(3, 5), (4, 7), (9, 2), (6, 8)]) == [0, 0, 1, 1]


@pytest.mark.filterwarnings("ignore")
def test_random_programs_at_many_sizes(device):
    draw = random.Random(0)
    for _ in range(40):
        program = [(draw.choice(list(INSTRUCTIONS)), draw.getrandbits(20)) for _ in range(6)]
        for seed in range(8):
            sizes = tuple(draw.choice((0, 1, *range(2, 19))) for _ in range(3))
            check_program(program, Bindings(sizes, seed), device)
    torch_kiln.sync()
    assert count("PlanReuse") > count("PlanBuild") / 10
