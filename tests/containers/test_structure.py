"""Keys, fields, devices, and containers in the rest of PyTorch."""

import copy
import dataclasses
import io
import pickle
from collections.abc import MutableMapping
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_structure, tree_unflatten
from torch.utils.data import DataLoader

import torch_kiln
from tests.containers import samples
from tests.containers.samples import Base, State, assert_equal, leaves, outline
from tests.support import run_script
from torch_kiln.containers import TensorDataClass, TensorDict

MAKERS = [samples.nested, samples.state, samples.distribution, samples.empty]
A, B, C = torch.zeros(2), torch.ones(2, 3), torch.full((2,), 2.0)


def small():
    return TensorDict({"z": A, ("n", "c"): C, "n": {"b": B}}, (2,))


def test_a_tensor_dict_is_a_mapping():
    x = small()
    assert isinstance(x, MutableMapping)
    assert (len(x), list(x), list(x["n"].keys())) == (2, ["n", "z"], ["b", "c"])
    assert x["n", "b"] is x["n"]["b"] is dict(x["n"].items())["b"] is B
    assert [key in x for key in ("z", ("n", "b"), "b", ("z", "b"), 0)] == [1, 1, 0, 0, 0]
    assert x.get(("n", "d"), 5) == x.pop("d", 5) == 5
    assert x.setdefault(("m", "a"), A) is x.pop(("m", "a")) is A
    del x["n", "c"]
    assert x.to_dict() == {"m": {}, "n": {"b": B}, "z": A}
    x.clear()
    assert not x
    assert x.shape == (2,)


def test_key_order_does_not_matter():
    first, second = TensorDict({"a": A, "c": C}, (2,)), TensorDict({"c": C}, (2,))
    second["a"] = A
    assert tree_structure(first) == tree_structure(second)
    assert torch.stack([first, second])["c"].tolist() == [[2, 2], [2, 2]]


def test_select_exclude_and_update():
    x = small()
    assert x.select(("n", "c"), "z").to_dict() == {"n": {"c": C}, "z": A}
    assert x.select("n", ("n", "c")).to_dict() == {"n": {"b": B, "c": C}}
    assert x.exclude(("n", "c"), "absent", ("z", "absent")).to_dict() == {"n": {"b": B}, "z": A}
    assert x.select().shape == (2,)
    inner = x["n"]
    x.update({"n": {"b": A}, ("m", "b"): B}, z=C)
    x.update(TensorDict({"n": {"d": B}}, (2,)))
    assert x.to_dict() == {"m": {"b": B}, "n": {"b": A, "c": C, "d": B}, "z": C}
    assert inner["d"] is B


def test_flattening_keys_and_back():
    x = samples.nested((2,)).exclude("longer")
    flat = x.flatten_keys("/")
    assert list(flat) == ["inner/empty", "inner/vector", "matrix", "no_elements", "scalar", "state"]
    assert_equal(flat.unflatten_keys("/"), x)
    with pytest.raises(ValueError, match=r"key \('n', 'b'\): expected one entry"):
        TensorDict({"n": {"b": A}, "n.b": C}, (2,)).unflatten_keys()


@pytest.mark.parametrize(
    "derive",
    [
        copy.copy,
        lambda x: TensorDict(x, (2,)),
        lambda x: x.select("n"),
        lambda x: x.exclude("z"),
        lambda x: x.unflatten_keys(),
        lambda x: TensorDict({}, (2,)).update(x),
    ],
)
def test_containers_share_tensors_and_no_structure(derive):
    x = small()
    derived = derive(x)
    assert derived["n", "b"] is B
    derived["n", "new"] = A
    assert ("n", "new") not in x


def test_assignment_reads_before_it_writes():
    x = TensorDict({"a": torch.tensor([1, 2, 0]), "b": torch.tensor([4, 5, 6])}, (3,))
    x[1:] = x[:-1]
    x[:] = {"a": x["b"], "b": x["a"]}
    assert (x["a"].tolist(), x["b"].tolist()) == ([4, 4, 5], [1, 1, 2])
    x = TensorDict({"a": torch.tensor([True, False]), "b": torch.ones(2)}, (2,))
    x[x["a"]] = 0
    assert x["b"].tolist() == [0, 1]


def test_apply_can_change_the_batch_shape():
    x = samples.nested((4, 3))
    total = x.apply(lambda leaf: leaf.sum(0), shape=(3,))
    assert outline(total) == outline(x[0])
    assert torch.equal(total["longer", "x"], x["longer", "x"].sum(0))


def test_fields_defaults_and_inheritance():
    class Tagged(TensorDataClass):
        tags: list = dataclasses.field(default_factory=list)

    class Child(State, Tagged):
        kinds: ClassVar[int] = 3
        label: str
        double_scalar: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.double_scalar = self.scalar * 2

    x = Child(vector=B, scalar=C, shape=(2,))
    assert x.tags is not Child(vector=B, scalar=C, shape=(2,)).tags
    picked = torch.stack([x, x])[0, 1]
    assert type(picked) is Child
    assert (picked.label, picked.tags, picked.extras, picked.kinds) == ("state", [], None, 3)
    assert picked.double_scalar == 4

    x.extras = {"c": C}
    assert x[0].extras["c"].shape == ()
    x.update(extras=None, label="new")
    assert (x[0].extras, x[0].label) == (None, "new")
    assert copy.copy(picked).update(x[0]).label == "new"
    assert x.select("scalar").to_dict() == {"scalar": C}
    assert list(x.exclude("scalar")) == ["double_scalar", "vector"]
    assert [each.shape for each in x] == [(), ()]


def test_the_dataclasses_module_works():
    @dataclasses.dataclass
    class Decorated(Base):
        count: int = 1

    x = dataclasses.replace(Decorated(vector=B, shape=(2,)), count=2)
    assert (x.shape, x[0].count, x[0].vector.shape) == ((2,), 2, (3,))


def test_a_field_cannot_hide_a_method():
    with pytest.raises(
        TypeError, match="key 'view': expected a field of Bad with a name of its own"
    ):

        class Bad(TensorDataClass):
            view: torch.Tensor


@pytest.mark.parametrize("place", ["kiln", "meta"])
def test_devices(place):
    x = samples.nested((2,), place)
    x["late", "a"] = A
    x["inner"]["b"] = B
    x["state"].scalar = C
    assert {leaf.device.type for leaf in leaves(x).values()} == {place}
    assert x.device.type == x[0].device.type == TensorDict({}, (), place).device.type == place

    free = small()
    assert free.device == torch.device("cpu")
    assert free.to(place).update(late=A).device.type == place
    assert free.update(late=A.to(place)).device is None


def test_assignment_moves_the_value(device):
    x = TensorDict({"a": torch.zeros(2)}, (2,))
    x[[1]] = TensorDict({"a": torch.ones(1)}, (1,), device)
    assert x["a"].tolist() == [0, 1]


@pytest.mark.parametrize("make", MAKERS)
def test_pytrees_round_trip(make):
    x = make((2, 3))
    assert_equal(tree_unflatten(*tree_flatten(x)), x)
    assert tree_flatten(tree_map(lambda leaf: leaf.dtype, x))[0] == [torch.float64] * len(leaves(x))


@pytest.mark.parametrize("make", MAKERS[:3])
def test_a_pytrees_batch_shape_follows_its_leaves(make):
    x = make((2, 3))
    assert_equal(tree_map(lambda leaf: leaf[0], x), x[0])
    assert_equal(tree_map(lambda *parts: torch.stack(parts), x, x), torch.stack([x, x]))
    assert_equal(torch.vmap(lambda each: each[1:] * 2)(x), x[:, 1:] * 2)
    assert tree_map(torch.sum, x).shape == ()


@pytest.mark.parametrize("place", ["cpu", "kiln"])
def test_as_scans_carry_inputs_and_outputs(place):
    def turn(state, step):
        state = torch.where(step["scalar"] > 1, state, (state * step["scalar"]).sqrt())
        return state, step.update(seen=state)

    start, steps = samples.state((3,)), samples.nested((5, 3))
    sources = [start.vector.requires_grad_(), steps["scalar"].requires_grad_()]
    last, outputs = torch_kiln.scan(turn, start.to(place), steps.to(place))

    state, rows = start, []
    for step in steps.unbind():
        state, row = turn(state, step)
        rows.append(row)
    assert_equal(last, state, exact=False)
    assert_equal(outputs, torch.stack(rows), exact=False)
    gradients = [torch.autograd.grad(each.vector.sum(), sources) for each in (last, state)]
    torch.testing.assert_close(*gradients)


def test_func_grad():
    gradient = torch.func.grad(lambda x: x["n", "b"].square().sum())(small())
    assert torch.equal(gradient["n", "b"], 2 * B)


@pytest.mark.parametrize("make", MAKERS)
def test_pickling_and_deep_copies(make):
    x = make((2, 3))
    for restored in (
        pickle.loads(pickle.dumps(x)),
        pickle.loads(pickle.dumps(x, 0)),
        copy.deepcopy(x),
    ):
        assert_equal(restored, x)
        assert repr(restored) == repr(x)
        restored[0] = 0
    assert all(leaf.all() for leaf in leaves(x).values())


def test_torch_load_takes_only_weights_and_maps_the_location(device):
    file = io.BytesIO()
    torch.save(small().to(device), file)
    file.seek(0)
    restored = torch.load(file, map_location="cpu", weights_only=True)
    assert_equal(restored, small())
    assert restored.update(late=A).device == torch.device("cpu")


def test_the_first_stored_format_opens():
    stored = torch.load(Path(__file__).with_name("format_1.pt"))
    assert (stored.shape, stored["n", "a"].tolist()) == ((2,), [1, 2])
    assert stored["policy"].mode.tolist() == [0, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_data_loaders_collate(workers):
    x = samples.nested((5, 2))
    dataset = [(each, {"state": each["state"]}) for each in x.unbind()]
    batches = list(DataLoader(dataset, batch_size=2, num_workers=workers, pin_memory=not workers))
    assert [batch.shape for batch, _ in batches] == [(2, 2), (2, 2), (1, 2)]
    assert_equal(torch.cat([batch for batch, _ in batches]), x)
    assert_equal(torch.cat([rest["state"] for _, rest in batches]), x["state"])
    assert batches[0][0]["scalar"].is_pinned() == (not workers)


def test_containers_need_neither_the_device_nor_dynamo():
    run_script("""
        import sys
        from torch_kiln.containers import TensorDict
        x = TensorDict({"a": torch.ones(2)}, (2,))
        assert torch.stack([x, x])[0].shape == (2,)
        assert not hasattr(torch, "kiln") and "torch._dynamo" not in sys.modules
    """)
