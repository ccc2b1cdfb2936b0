"""Scripts for PyTorch/XLA, each in a process of its own, since the aliases cannot be undone."""

import textwrap

import pytest
import torch

from tests.support import ROOT, run_python, run_script, snippets

TRAINING = """
    import sys
    import torch
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met
    import torch_xla.distributed.parallel_loader as pl
    from torch_xla import runtime as xr

    def train(index, path):
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(12, 4), torch.randn(12, 1))
        batches = torch.utils.data.DataLoader(data, 4)
        model, reference = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
        reference.load_state_dict(model.state_dict())
        model.to("xla")
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
        losses, expected, tracker = [], [], xm.RateTracker()

        loader = pl.MpDeviceLoader(batches, torch_xla.device())
        for step, (x, y) in enumerate(loader):
            optimizers[0].zero_grad()
            loss = (torch.compile(model, backend="openxla")(x) - y).square().mean()
            loss.backward()
            xm.optimizer_step(optimizers[0])
            xm.add_step_closure(lambda loss: losses.append(loss.item()), args=(loss,))
            assert len(losses) == step
            tracker.add(len(x))
        for x, y in batches:
            optimizers[1].zero_grad()
            loss = (reference(x) - y).square().mean()
            loss.backward()
            optimizers[1].step()
            expected.append(loss.item())
        torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-5)
        assert len(loader) == 3 and tracker.rate() > 0 and tracker.global_rate() > 0
        assert met.counter_value("MarkStep") == 3 and xr.get_num_cached_compilation_graph() > 0
        xm.save({"model": model.state_dict(), "tied": model.weight.detach()[0]}, path)
        xm.master_print("rank", index, xr.global_ordinal(), xr.world_size(), xr.device_type())

    if __name__ == "__main__":
        torch_xla.launch(train, args=(sys.argv[1],))
"""


def kiln_run(folder, source, *arguments, **environment):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    command = "import sys, torch_kiln._cli as cli; sys.exit(cli.main())"
    result = run_python("-c", command, "run", "--xla", script, *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result


def test_a_training_script_runs_unchanged(tmp_path):
    cache, saved = tmp_path / "cache", tmp_path / "model.pt"
    result = kiln_run(tmp_path, TRAINING, saved, PT_XLA_DEBUG=1, XLA_PERSISTENT_CACHE_PATH=cache)
    assert result.stdout == "rank 0 0 1 CPU\n"
    assert "kiln: compiled" in result.stderr
    assert "kiln: cut at" in result.stderr
    assert any(cache.iterdir())
    loaded = torch.load(saved)
    assert loaded["model"]["weight"].is_cpu
    assert loaded["model"]["weight"].data_ptr() == loaded["tied"].data_ptr()


def test_the_pages_script(tmp_path):
    (script,) = snippets("docs/xla.md")
    assert kiln_run(tmp_path, script).stdout.count("loss") == 3


def test_the_names_work():
    run_script(
        """
        import io, pytest
        torch_kiln.xla.install()
        torch_kiln.xla.install()
        import torch_xla
        import torch_xla.core.xla_model as xm
        from torch_xla.amp import autocast
        from torch_xla.experimental.scan import scan
        from torch_xla.experimental.scan_layers import scan_layers

        device = torch_kiln.device()
        assert [xm.xla_device()] == [torch_xla.device(0)] == torch_xla.devices() == [device]
        assert torch_xla.device_count() == 1 and xm.is_master_ordinal()
        x = torch.ones(2, 2, device="xla")
        with torch.device("xla"):
            made = [torch.arange(3), torch.nn.Linear(2, 2).weight]
        made += [
            torch.tensor([1.0], device="xla:0"), torch.randn(2, device=torch.device("xla")),
            torch.ones(2).to("xla"), torch.zeros_like(torch.ones(2), device="xla"),
            torch.eye(2, device="xla"), torch.randperm(4, device="xla"), x.to("xla", torch.half),
            torch.linspace(0, 1, 3, device="xla"), torch.as_tensor([1], device="xla"),
            torch.ones(2).new_zeros(2, device="xla"), torch.randint(3, (2,), device="xla"),
        ]
        assert {each.device for each in made} == {device}
        assert x.to("xla") is x and x.to(device="xla:0") is x
        assert x.to("cpu").tolist() == [[1, 1]] * 2
        weight = torch.ones(2, requires_grad=True)
        (weight.to("xla").to("xla", torch.double) * 3).sum().backward()
        assert weight.grad.tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="one device"):
            torch.ones(2, device="xla:1")
        file = io.BytesIO()
        xm.save(x, file)
        assert torch.load(io.BytesIO(file.getvalue()), map_location="xla").device == device
        for context in (autocast(device), torch.autocast("xla", dtype=torch.bfloat16)):
            with context:
                assert (x @ x).dtype == torch.bfloat16

        torch_xla.manual_seed(7)
        assert xm.get_rng_state() == 7
        first, state, second = torch.rand_like(x), xm.get_rng_state(), torch.rand_like(x)
        xm.set_rng_state(state)
        assert torch.rand_like(x).equal(second)
        xm.set_rng_state(7)
        assert torch.rand_like(x).equal(first) and not first.equal(second)
        xm.wait_device_ops()
        memory = xm.get_memory_info(device)
        assert 0 < memory["bytes_used"] <= memory["peak_bytes_used"] < memory["bytes_limit"]

        seen = []
        for region in (torch_xla.step(), torch_xla.compile(full_graph=True)):
            with region:
                xm.add_step_closure(lambda y: seen.append(y.sum().item()), (x + len(seen),))
        torch_xla.compile(xm.add_step_closure)(seen.append, (0,))
        assert seen == [4, 8, 0]
        with pytest.raises(RuntimeError, match="full_graph"), torch_xla.compile(full_graph=True):
            (x + 1).sum().item()

        assert scan(lambda c, row: (c + row, c), x[0], x, is_fn_pure=True)[0].tolist() == [3, 3]
        assert scan_layers([torch.nn.ReLU()] * 2, -x, is_layer_pure=True).sum() == 0

        import torch_xla.distributed.spmd as xs
        from torch_xla.experimental.custom_kernel import flash_attention
        for call, word in (
            (xs.Mesh, "SPMD"), (torch_xla.runtime.use_spmd, "SPMD"), (flash_attention, "Pallas"),
            (torch_xla.tpu.version, "TPU"), (lambda: xm.xla_device(devkind="TPU"), "TPU"),
        ):
            with pytest.raises(NotImplementedError, match=f"no counterpart in Kiln.*{word}"):
                call()
        with pytest.raises(AttributeError, match="torch_xla.unknown has no counterpart"):
            torch_xla.unknown
        with pytest.raises(ImportError, match="unknown has no counterpart"):
            import torch_xla.distributed.unknown
        """
    )


def test_a_real_torch_xla_is_hidden_only_when_asked(tmp_path):
    (tmp_path / "torch_xla.py").write_text("is_real = True\n")
    run_script(
        """
        import pytest
        with pytest.raises(RuntimeError, match="force=True"):
            torch_kiln.xla.install()
        import torch_xla
        assert torch_xla.is_real and not hasattr(torch, "kiln")
        torch_kiln.xla.install(force=True)
        import torch_xla
        assert torch_xla.device() == torch_kiln.device()
        """,
        PYTHONPATH=tmp_path,
    )


def test_the_aliases_are_opt_in():
    with pytest.raises(ModuleNotFoundError):
        import torch_xla  # noqa: F401


def test_replicas_without_torchrun(tmp_path):
    script = (ROOT / "tests/xla/replicas.py").read_text()
    result = kiln_run(tmp_path, script, CPU_NUM_DEVICES=2, GLOO_SOCKET_IFNAME="lo")
    assert result.stdout == "3 from 2\n" + "passed\n" * 4
    assert "nothing ran" not in result.stderr


def test_the_parts_for_one_process_and_then_its_exit(tmp_path):
    """One process serves both, since importing PyTorch takes longer than either."""
    files = [f"tests/xla/{name}.py" for name in ("names", "steps", "training")]
    result = run_script(
        f"""
        import contextlib, sys, threading, time, pytest
        torch_kiln.xla.install()
        with contextlib.redirect_stdout(sys.stderr):
            assert pytest.main(["-q", "-p", "no:cacheprovider", "--capture=sys", *{files}]) == 0

        import torch_xla
        import torch_xla.core.xla_model as xm
        import torch_xla.debug.profiler as xp

        xp.start_server(9012)
        xp.trace_detached("localhost:9012", {str(tmp_path)!r}, duration_ms=10**9)
        while not torch_kiln.xla._profiler._running:
            time.sleep(0.01)
        unfinished = iter(torch_xla.distributed.parallel_loader.MpDeviceLoader(range(99), "xla"))
        x = torch.ones(2, device="xla").cosh() * next(unfinished)
        # Set at exit, just before Python joins its thread pools.
        is_exiting = threading.Event()
        threading._register_atexit(is_exiting.set)
        for closure in (is_exiting.wait, lambda: print(x.tolist()), lambda: 1 / 0):
            xm.add_step_closure(closure, run_async=True)
        torch_xla.sync()
        """,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
    )
    assert result.stdout == "[0.0, 0.0]\n"
    assert "step closure raised ZeroDivisionError" in result.stderr
    (profile,) = tmp_path.iterdir()
    assert "aten::cosh" in profile.read_text()
