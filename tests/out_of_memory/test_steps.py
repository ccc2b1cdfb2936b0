"""Running out of memory leaves every tensor as it was."""

import subprocess
from pathlib import Path

import torch

import torch_kiln
from tests.support import peak_bytes, run_python, run_script


def test_each_allocation_of_a_training_step_may_fail(tmp_path):
    library = tmp_path / "failing_allocator.so"
    source = Path(__file__).with_name("failing_allocator.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    result = run_python("-m", "tests.out_of_memory.trials", LD_PRELOAD=library)
    assert result.returncode == 0, result.stderr
    stopped = list(map(int, result.stdout.split()))
    assert len(stopped) == 16
    assert min(stopped) >= 10


def test_under_a_real_limit():
    run_script("""
        import copy, resource, pytest
        from torch import nn
        device = torch_kiln.device()
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))

        # ATen allocates its result between two writes.
        first, second = torch.zeros(2, 2**22).to(device)
        first.add_(1)
        huge = first.expand(2**12, -1).topk(2**22).values
        second.add_(1)
        with pytest.raises(RuntimeError, match="allocate"):
            torch_kiln.sync()
        assert (first.sum().item(), second.sum().item()) == (0, 0)

        # A first batch that is too large, for weights and statistics that are still pending.
        model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64)).to(device)
        for each in (model, model[1:]):
            pending, width = copy.deepcopy(each), 4 if each is model else 64
            with pytest.raises(torch.OutOfMemoryError):
                pending(torch.ones(2**29, width, device=device)).cpu()
            for name in ("weight", "running_var"):
                assert getattr(pending[-1], name).tolist() == [1] * 64
    """)


def test_an_ordinary_update_saves_no_copy(device):
    model = torch.nn.Linear(1024, 1024).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(4, 1024).to(device)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    assert peak_bytes(step) < 1.5 * model.weight.nbytes


def test_a_large_cache_is_not_copied_for_each_small_run(device):
    cache, row = torch.zeros(4096, 256).to(device), torch.ones(1, 256).to(device)

    def decode():
        cache.index_copy_(0, torch.tensor([7]).to(device), row)
        (row @ cache.T).sum().item()

    assert peak_bytes(decode) < cache.nbytes / 4
    torch_kiln.sync()
    assert cache.sum().item() == 256
