"""Without any sync(), memory and the number of graphs stay bounded."""

import pytest
import torch
from torch import nn

import torch_kiln
from tests.support import assert_same, count, peak_bytes, run_script
from torch_kiln import metrics, runtime

pytestmark = pytest.mark.usefixtures("empty_caches")
MIB = 2**20


def test_a_long_loop_settles_on_a_few_graphs(device):
    def simulate(device):
        state, weights = torch.linspace(-1, 1, 64).view(8, 8).to(device), torch.eye(8).to(device)
        for step in range(1000):
            if step == 500:
                metrics.clear_all()
            for _ in range(25):
                state = ((state @ weights) * 0.9 + 0.05).tanh()
        return state

    expected = simulate("cpu")
    assert_same(simulate(device), expected)
    assert count("ExecuteComputation") >= 3
    assert runtime.get_num_cached_compilation_graph() <= 3


def test_a_loop_that_copies_batches_from_the_host_holds_few_of_them(device):
    batch = torch.ones(MIB)
    total = torch.zeros(()).to(device)

    def loop():
        for _ in range(1000):
            total.add_(batch.to(device).mean())

    assert peak_bytes(loop) < 320 * MIB
    assert total.item() == 1000
    assert count("ExecuteComputation") > 10
    assert runtime.get_num_cached_compilation_graph() <= 3
    metrics.clear_all()
    loop()
    assert total.item() == 2000
    assert count("KernelCompile") == count("UncachedCompile") == 0


def test_eight_micro_batches_peak_near_one(device):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
    model, batches = model.to(device), torch.randn(8, 2048, 64).to(device)

    def accumulate(iterations):
        model.zero_grad()
        return peak_bytes(
            lambda: [model(x).square().mean().backward() for x in batches[:iterations]]
        )

    one = accumulate(1)
    assert one > 15 * batches[0].nbytes
    assert accumulate(8) < 1.15 * one


def test_an_input_that_was_dropped_is_freed_during_the_run(device):
    x = torch.ones(MIB).to(device)
    before = torch.accelerator.memory_allocated()
    total = x.sum()
    del x
    assert torch.accelerator.memory_allocated() == before
    torch_kiln.sync()
    assert torch.accelerator.memory_allocated() <= before - 4 * MIB
    assert total.item() == MIB


def test_a_million_operators_cost_memory_and_plans_in_proportion():
    result = run_script("""
        import resource
        from torch_kiln.metrics import counter_value
        x = torch.zeros(4, dtype=torch.int64, device=torch_kiln.device())
        def run(operators):
            global x
            for _ in range(operators):
                x = x + 1
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        early = run(200_000)
        print(run(800_000) - early, x[0].item())
        print(*map(counter_value, ("PlanBuild", "KernelCompile")))
    """)
    growth_in_kib, value, plans, kernels = map(int, result.stdout.split())
    assert value == 1_000_000
    assert growth_in_kib < 32 * 1024
    assert plans <= 3
    assert kernels <= 5
