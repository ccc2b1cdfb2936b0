"""What importing the package and registering the device do to a process."""

import pytest
import torch

import torch_kiln
from tests.support import run_python, run_script
from torch_kiln._build_info import TORCH_SERIES


def test_the_import_changes_nothing():
    result = run_python(
        "-c",
        """if True:
        import os, signal, torch
        from torch.optim import optimizer
        from torch.utils.benchmark import Timer
        from multiprocessing.reduction import ForkingPickler
        reducers = ForkingPickler._extra_reducers
        def state():
            return (
                torch._C._get_privateuse1_backend_name(), torch.accelerator.current_accelerator(),
                torch._C._dispatch_dump_table("aten::add.Tensor"), torch.get_rng_state().tolist(),
                torch.autograd.is_multithreading_enabled(), torch.get_num_threads(),
                len(optimizer._global_optimizer_post_hooks), torch.UntypedStorage.byteswap,
                optimizer.Optimizer.profile_hook_step, torch.nn.Module._apply,
                dict(vars(torch.Tensor)), dict(vars(torch.UntypedStorage)), dict(reducers),
                torch.autograd._make_grads, torch.autograd.function.BackwardCFunction.apply,
                torch.utils.data._utils.fetch._MapDatasetFetcher.fetch, vars(Timer)["_timeit"],
                signal.getsignal(signal.SIGINT), hasattr(torch, "kiln"), dict(os.environ),
            )
        before = state()
        import torch_kiln
        assert state() == before
        def backward():
            torch.ones(1, requires_grad=True).sum().backward()
        backward()
        if os.fork() == 0:
            backward()
            os._exit(0)
        assert os.wait()[1] == 0
        torch_kiln.device()
        assert state() != before
        """,
    )
    assert result.returncode == 0, result.stderr


def test_the_device_can_come_after_a_backward_pass():
    run_script("""
        import os, threading
        torch.ones(1, requires_grad=True).sum().backward()
        x = torch.ones(2, device=torch_kiln.device(), requires_grad=True)
        (x * 3).sum().backward()
        thread = threading.Thread(target=(x * 4).backward, args=(torch.ones(2).to("kiln"),))
        thread.start()
        thread.join()
        assert x.grad.tolist() == [7, 7]
        # PyTorch 2.12 aborts if Python exits while that thread still frees its locals.
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            os.sched_yield()
    """)


def test_another_version_of_pytorch_gets_one_sentence():
    result = run_python("-c", "import torch; torch.__version__ = '2.9.1'; import torch_kiln")
    assert result.stderr.splitlines()[-1] == (
        f"ImportError: torch_kiln was built for PyTorch {TORCH_SERIES}, but PyTorch 2.9.1 is"
        f" installed: install torch=={TORCH_SERIES}.* to use it, or build torch_kiln again."
    )


def test_a_bad_setting_is_named_and_registers_nothing():
    run_script("""
        import os, pytest
        for name in ("FUSION", "DEBUG", "MAX_ISA", "DUMP", "GUARDS", "VERIFY"):
            name = "KILN_" + name
            os.environ[name] = "yes"
            with pytest.raises((ValueError, RuntimeError), match=name + ".*'yes'"):
                torch_kiln.device()
            del os.environ[name]
        assert not hasattr(torch, "kiln")
        assert torch.ones(2, device=torch_kiln.device()).sum().item() == 2
    """)


def test_kiln_fusion_0_leaves_everything_to_aten():
    source = """
        print((torch.ones(2, device=torch_kiln.device()) * 2).tolist())
        print(*map(torch_kiln.metrics.counter_value, ("KernelLaunch", "unfused::mul")))
    """
    assert run_script(source, KILN_FUSION=0).stdout == "[2.0, 2.0]\nNone 1\n"


def test_there_is_one_device(device):
    assert device == torch_kiln.device(0) == torch.empty(1, device="kiln").device
    assert torch_kiln.device_count() == torch.kiln.device_count() == 1
    with pytest.raises(ValueError, match="one kiln device"):
        torch_kiln.device(1)
    with pytest.raises(RuntimeError, match="one device"):
        torch.empty(1, device="kiln:1")
