"""Aliasing, copies and files."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_kiln
from tests.support import assert_identical, check, count, run_script


def through_file(value, map_location=None, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    # Newer releases read the old format only as a full pickle.
    is_zip = options.get("_use_new_zipfile_serialization", True)
    return torch.load(file, map_location, weights_only=is_zip)


def test_views_alias_across_cuts():
    def function(x):
        row, column = x[1], x.t()[2]
        row.mul_(2)
        torch_kiln.sync()
        column.add_(row[:3])
        return x, row, column, x.view(torch.int32)

    check(function, torch.randn(3, 4))


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": through_file,
    "old torch.save": lambda value: through_file(value, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_keeps_the_aliasing_that_it_keeps_on_the_cpu(way):
    def function(x):
        pending = x * 2
        whole, part, again = COPIES[way]((pending, pending[2::2], pending))
        assert whole.device == x.device
        whole.add_(1)
        return pending, whole, part, again

    check(function, torch.arange(8.0))


@pytest.mark.parametrize(("source", "target"), [("cpu", "kiln"), ("kiln", "cpu")])
def test_a_file_moves_between_devices_with_its_aliasing(source, target):
    x = torch.arange(6.0, device=source)
    whole, part = through_file((x, x[4:]), map_location=target)
    whole.neg_()
    assert (part.device.type, part.tolist()) == (target, [-4, -5])


def test_safetensors_saves_pending_tensors(device, tmp_path):
    tensors = {"a": torch.ones(3, device=device) * 2, "b": torch.arange(3, device=device)}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    assert_identical(tensors, safetensors.torch.load_file(tmp_path / "file"))


def test_moving_a_model_keeps_its_parameters_and_ties(device):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    weight = model[1].weight = model[0].weight
    expected = weight.detach() - 1
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.to(device)
    assert model[0].weight is model[1].weight is weight
    weight.sum().backward()
    optimizer.step()
    assert weight.device == device
    assert model.cpu()[1].weight is weight
    assert_identical(weight, expected)


def test_the_host_may_change_its_tensor_after_a_copy(device):
    source, x = torch.ones(3), torch.zeros(3, device=device)
    early = x + 1
    x.copy_(source)
    moved = source.to(device)
    source.zero_()
    assert [y.tolist() for y in (x, moved, early)] == [[1] * 3] * 3


def test_resizing_keeps_the_contents():
    def function(x):
        y = x * 2
        y.resize_(10)[4:] = 1
        return (
            y,
            torch.add(x, x, out=x.new_empty(0)),
            x.new_empty(0).set_(y.untyped_storage(), 2, (3,)),
        )

    check(function, torch.randn(4))


def test_a_storage_can_be_read_sliced_and_swapped():
    def function(x):
        y = x + 1
        storage = y.untyped_storage()
        storage[4:8].fill_(0)
        storage.byteswap(torch.int32)
        return y, storage[3], storage.tolist()

    check(function, torch.arange(3, dtype=torch.int32))


def test_a_tensor_past_its_storage_is_refused(device):
    x = torch.ones(8, device=device)
    x.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="reaches past the 4 bytes of its storage"):
        x.sum()


def test_more_than_two_to_the_31_elements(device):
    size = 2**31 + 77
    x = torch.ones(size, dtype=torch.uint8, device=device)
    x[-3] = 5
    x.mul_(2)
    assert (x.sum().item(), x[-3].item(), x.argmax().item()) == (2 * size + 8, 10, size - 3)
    assert x[torch.tensor([size - 3, size - 1])].tolist() == [10, 2]
    assert count("KernelLaunch") > 0
    del x
    torch.accelerator.empty_cache()


def test_no_public_method_of_a_tensor_or_its_storage_crashes():
    result = run_script("""
        import contextlib, warnings
        warnings.simplefilter("ignore")
        def tensor():
            return torch.arange(4.0, device=torch_kiln.device()) + 1
        worked = 0
        for make in (tensor, lambda: tensor().untyped_storage()):
            for name in dir(make()):
                for arguments in ((), (1,), (make(),), (torch.float32,), (0, 1), (abs,)):
                    if not name.startswith("_"):
                        with contextlib.suppress(Exception):
                            found = getattr(make(), name)
                            repr(found(*arguments) if callable(found) else found)
                            worked += 1
        print(worked)
    """)
    assert int(result.stdout.split()[-1]) > 700
