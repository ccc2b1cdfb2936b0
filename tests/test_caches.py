"""The memory caches: what shares an entry, what must not, and their bounds."""

import pytest
import torch

import torch_kiln
from tests.support import check, count, run_script
from torch_kiln import runtime

pytestmark = pytest.mark.usefixtures("empty_caches")
graphs = runtime.get_num_cached_compilation_graph


def test_a_new_size_adds_a_plan_and_a_new_computation_a_graph():
    def state():
        return graphs(), count("PlanBuild"), count("KernelCompile"), count("CachedCompile")

    assert graphs() == 0
    check(torch.exp, torch.randn(5))
    assert state() == (1, 1, 1, 0)
    check(torch.exp, torch.randn(5))
    assert state() == (1, 1, 1, 1)
    check(torch.exp, torch.randn(50))
    assert state() == (1, 2, 1, 2)
    check(torch.sin, torch.randn(50))
    assert state() == (2, 3, 2, 2)
    runtime.clear_cache()
    assert graphs() == 0
    check(torch.sin, torch.randn(50))
    assert state() == (1, 4, 3, 2)


NEAR_TWINS = {
    "wiring": (lambda x, y: (x + y) * x, lambda x, y: (x + y) * y),
    "order": (lambda x, y: (x + y) - x, lambda x, y: x - (x + y)),
    "aliasing": (lambda x, y: x[0].add_(1) + y[0], lambda x, y: x[0].add_(1) + x[0]),
    "in place": (lambda x, y: (x.add(y), x, y), lambda x, y: (x.add_(y), x, y)),
    "which is written": (lambda x, y: (x.mul_(y), y), lambda x, y: (x, torch.mul(x, y, out=y))),
    "dim": (lambda x, y: x.sum(0) + y, lambda x, y: x.sum(1) + y),
    "exponent": (lambda x, y: x**2, lambda x, y: x**3),
    "dtype": (lambda x, y: x.half(), lambda x, y: x.bfloat16()),
}


@pytest.mark.parametrize("difference", NEAR_TWINS)
def test_near_twins_do_not_share_a_graph(difference):
    for function in NEAR_TWINS[difference] * 2:
        check(function, torch.randn(4, 4), torch.randn(4, 4))
    assert graphs() == 2


def test_a_plan_that_relies_on_an_overlap_checks_it_on_each_hit():
    for first in (0, 1):
        runtime.clear_cache()
        for written, read in [(0, first), *((i, j) for i in range(4) for j in range(4))]:

            def function(x, written=written, read=read):
                x[written : written + 6] = x[read : read + 6] * 2
                return x[read : read + 6] + 1, x

            check(function, torch.randn(10))
        assert graphs() == 1


def test_reading_three_values_runs_the_work_once(device):
    x = torch.arange(4.0).to(device) * 2
    total, largest, mean = x.sum(), x.max(), x.mean()
    assert (total.item(), largest.item(), mean.item()) == (12, 6, 3)
    assert count("ExecuteComputation") == count("aten::_local_scalar_dense") == 1


def test_results_that_nobody_can_reach_are_not_computed(device):
    x = torch.ones(4).to(device)
    (x @ x).exp()
    x.outer(x).mm(x.outer(x))
    torch_kiln.sync()
    assert count("KernelLaunch") == count("unfused::mm") == 0


def test_memory_is_flat_over_twenty_thousand_shapes():
    result = run_script("""
        import resource
        device = torch_kiln.device()
        source = torch.rand(60_000)
        def run(sizes):
            for size in sizes:
                x = source[:size].to(device)
                # flip has no shape rule, so its metadata is cached too.
                assert (x.flip(0) * 2).max().item() == source[:size].max().item() * 2
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        full = run(range(50_000, 60_000))
        print(run(range(30_000, 50_000)) - full, torch_kiln.metrics.counter_value("PlanBuild"))
    """)
    growth_in_kib, plans = map(int, result.stdout.split())
    assert plans == 30_000
    assert growth_in_kib < 4096


def test_the_number_of_graphs_is_bounded(device):
    x = torch.ones(2).to(device)
    for number in range(4500):
        result = x
        for bit in range(13):
            result = result.neg() if number >> bit & 1 else result.abs()
        del result
        torch_kiln.sync()
    assert count("UncachedCompile") == 4500
    assert graphs() == 4096
