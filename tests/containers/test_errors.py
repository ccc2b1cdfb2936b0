"""An error names the path, what was expected and what was found, and changes nothing."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from tests.containers import samples
from tests.containers.samples import State, assert_equal, leaves
from torch_kiln.containers import TensorDict, TensorDistribution


def sample(device):
    data = {"a": torch.rand(4, 3), "n": {"b": torch.rand(4, 3, 2), "z": torch.rand(4, 3).long()}}
    return TensorDict(data, (4, 3), device)


def changed(x, key, function):
    x = x.clone()
    x[key] = function(x[key])
    return x


def assign(x, index, value):
    x[index] = value


def state(x, **fields):
    return State(**({"vector": x["a"], "scalar": x["a"]} | fields), shape=x.shape)


NB = ("n", "b")
AT_NB = "key ('n', 'b'): expected "
PREFIX = "a shape that starts with the batch shape (4, 3), found "
CASES = {
    "construct": (
        lambda x: TensorDict({"n": {"b": x["a"].t()}}, (4, 3)),
        ValueError,
        AT_NB + PREFIX + "(3, 4)",
    ),
    "leaf type": (
        lambda x: TensorDict({NB: 1}, ()),
        TypeError,
        AT_NB + "a Tensor, a container or a mapping, found int",
    ),
    "key type": (
        lambda x: TensorDict({"n": {1: x["a"]}}, ()),
        TypeError,
        "key 'n': expected a string or a tuple of strings as a key, found 1",
    ),
    "shape type": (
        lambda x: TensorDict({}, "4"),
        ValueError,
        "expected a tuple of sizes as the batch shape, found '4'",
    ),
    "set": (
        lambda x: assign(x, ("n", "new", "c"), x["a"][0]),
        ValueError,
        "key ('n', 'new', 'c'): expected " + PREFIX + "(3,)",
    ),
    "set below a leaf": (
        lambda x: assign(x, ("a", "b"), x["a"]),
        TypeError,
        "key ('a', 'b'): expected a container at ('a',), found Tensor",
    ),
    "get": (
        lambda x: x["n", "c"],
        KeyError,
        "key ('n', 'c'): expected one of ['b', 'z'], found 'c'",
    ),
    "select": (
        lambda x: x.select(("a", "c")),
        KeyError,
        "key ('a', 'c'): expected a container at ('a',), found Tensor",
    ),
    "update": (
        lambda x: x.update({"a": x["a"] + 1, "c": x["a"], "n": {"b": x["a"], "z": x["a"][0]}}),
        ValueError,
        "key ('n', 'z'): expected " + PREFIX + "(3,)",
    ),
    "flatten": (
        lambda x: TensorDict({**x, "n.b": x["a"]}, (4,)).flatten_keys(),
        ValueError,
        "key 'n.b': expected a flat key of its own, found 'n.b', as for ('n', 'b')",
    ),
    "too many indices": (
        lambda x: x[0, ..., 0, 0],
        IndexError,
        "expected an index of at most 2 dimensions for the batch shape (4, 3), found 3",
    ),
    "two ellipses": (
        lambda x: x[..., 0, ...],
        IndexError,
        "expected at most one ... in an index, found more",
    ),
    "index type": (
        lambda x: x[0, "a"],
        TypeError,
        "expected a key, or an index of integers, slices, None, ..., tensors and masks, found str",
    ),
    "out of range": (
        lambda x: x[4],
        IndexError,
        "expected an index within dimension 0 of the batch shape (4, 3), found 4",
    ),
    "mask": (lambda x: x[x["a"][0] > 0], IndexError, "expected a mask of shape (4,), found (3,)"),
    "assign keys": (
        lambda x: assign(x, 0, x[1].exclude(NB)),
        ValueError,
        AT_NB + "the keys ['b', 'z'], found ['z']",
    ),
    "assign batch": (
        lambda x: assign(x, 0, x[:, 0]),
        ValueError,
        "expected a value whose batch shape broadcasts to (3,), found (4,)",
    ),
    "assign event": (
        lambda x: assign(x, 0, changed(x[1], NB, lambda b: b[..., 0])),
        ValueError,
        AT_NB + "the event shape (2,), found ()",
    ),
    "assign dtype": (
        lambda x: assign(x, [0, 1], x[2:].float()),
        TypeError,
        "key ('n', 'z'): expected torch.int64, found torch.float32",
    ),
    "assign type": (
        lambda x: assign(x, 0, None),
        TypeError,
        "expected a TensorDict, a Tensor or a number, found NoneType",
    ),
    "dim": (lambda x: x.unbind(2), IndexError, "expected a batch dimension from -2 to 1, found 2"),
    "permute": (
        lambda x: x.permute(0, -2),
        ValueError,
        "expected each of 2 batch dimensions once, found (0, -2)",
    ),
    "reshape": (
        lambda x: x.reshape(5, -1),
        ValueError,
        "expected a shape with as many elements as the batch shape (4, 3), found (5, -1)",
    ),
    "expand": (
        lambda x: x.expand(4, 6),
        ValueError,
        "expected a shape to which the batch shape (4, 3) expands, found (4, 6)",
    ),
    "split": (
        lambda x: x.split([1, 2]),
        ValueError,
        "expected sizes that add up to 4, found (1, 2)",
    ),
    "gather": (
        lambda x: x.gather(0, x["n", "z"][0]),
        ValueError,
        "expected an index that fits the batch shape (4, 3) outside dim 0, found (3,)",
    ),
    "stack batch": (
        lambda x: torch.stack([x, x[1:]]),
        ValueError,
        "expected the batch shape (4, 3), found (3, 3)",
    ),
    "stack nested": (
        lambda x: torch.stack([x, changed(x, "n", lambda n: n["z"])]),
        TypeError,
        "key 'n': expected a TensorDict, found Tensor",
    ),
    "stack leaf": (
        lambda x: torch.stack([x, changed(x, NB, lambda b: {"c": b})]),
        TypeError,
        AT_NB + "a Tensor, found TensorDict",
    ),
    "stack class": (
        lambda x: torch.stack([x, state(x)]),
        TypeError,
        "expected a TensorDict, found State",
    ),
    "stack static": (
        lambda x: torch.stack([state(x), state(x, label="other")]),
        ValueError,
        "key 'label': expected 'state', found 'other'",
    ),
    "cat": (
        lambda x: torch.cat([x, x[:1, :2]]),
        ValueError,
        "expected the batch shape (1, 3), found (1, 2)",
    ),
    "add batch": (
        lambda x: x + x[:2],
        ValueError,
        "expected a shape that broadcasts with the batch shape (4, 3), found (2, 3)",
    ),
    "add event": (
        lambda x: x + changed(x, NB, lambda b: b[..., 0]),
        ValueError,
        AT_NB + "an event shape like (2,), found ()",
    ),
    "apply shape": (
        lambda x: x["n"].apply(lambda leaf: leaf[0]),
        ValueError,
        "key 'b': expected " + PREFIX + "(3, 2)",
    ),
    "apply type": (
        lambda x: x.apply(lambda leaf: None),
        TypeError,
        "key 'a': expected the function to return a Tensor, found NoneType",
    ),
    "field": (
        lambda x: state(x, extras={"b": x["a"][0]}),
        ValueError,
        "key ('extras', 'b'): expected " + PREFIX + "(3,)",
    ),
    "unknown field": (
        lambda x: setattr(state(x), "vectr", x["a"]),
        TypeError,
        "key 'vectr': expected one of State's fields "
        "['vector', 'label', 'scalar', 'extras'], found 'vectr'",
    ),
    "missing field": (
        lambda x: State(vector=x["a"], shape=()),
        TypeError,
        "key 'scalar': expected a value for this field of State, found none",
    ),
    "event_dims": (
        lambda x: TensorDistribution(Normal, loc=x["a"], scale=1, event_dims=3),
        ValueError,
        "expected event_dims from 0 to 2, found 3",
    ),
}


@pytest.mark.parametrize("mode", ["cpu", "kiln", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_the_same_error_in_every_mode(name, mode, fresh_dynamo):
    function, kind, message = CASES[name]
    x = sample("kiln" if mode == "kiln" else "cpu")
    before = x.clone()
    with pytest.raises(kind) as caught:
        (torch.compile(function, backend="eager") if mode == "compiled" else function)(x)
    assert caught.value.args == (message,)
    assert_equal(x, before)


@pytest.mark.parametrize("name", CASES)
def test_fullgraph_quotes_the_error(name, fresh_dynamo):
    function, kind, message = CASES[name]
    with pytest.raises(torch._dynamo.exc.Unsupported) as caught:
        torch.compile(function, backend="eager", fullgraph=True, dynamic=True)(sample("cpu"))
    assert f"{kind.__name__}({message!r})" in str(caught.value)


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(3)


@pytest.mark.parametrize(
    ("make", "value", "message"),
    [
        (lambda: torch.ones(1).expand(3), 5, "an expanded one"),
        (lambda: torch.ones(3, requires_grad=True), 5, "a leaf of autograd"),
        (lambda: torch.ones(4, requires_grad=True)[1:], 5, "a leaf of autograd"),
        (lambda: torch.ones(2, 3, requires_grad=True).exp().unbind()[0], 5, "a view from split"),
        (lambda: torch.ones(2, 3).unbind()[0], torch.ones((), requires_grad=True), "a view from"),
        (inference_tensor, 5, "an inference tensor"),
        (lambda: torch.ones(3, dtype=torch.uint8), 300, "overflow"),
    ],
)
def test_a_late_leaf_that_cannot_be_written_stops_all_writes(make, value, message):
    x = TensorDict({"a": torch.zeros(3), "n": {"z": make()}}, (3,))
    with pytest.raises(RuntimeError, match=rf"key \('n', 'z'\): .*{message}"):
        x[1] = value
    assert x["a"].tolist() == [0, 0, 0]
    assert x["a"]._version == 0


@pytest.mark.parametrize("place", ["cpu", "kiln"])
@pytest.mark.parametrize(
    "make_index",
    [
        lambda mask: torch.tensor([0, 9]),
        lambda mask: (mask, torch.tensor([0, 9])),
        lambda mask: mask,
    ],
)
def test_an_index_whose_values_are_wrong_stops_all_writes(place, make_index):
    x = sample(place)
    before = x.to("cpu", copy=True)
    index = make_index(torch.tensor([True, False, True, False], device=place))
    value = x * 0 + 7 if isinstance(index, torch.Tensor) and index.dtype == torch.bool else 7

    def assign_and_wait():
        x[index] = value
        x.cpu()

    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|shape mismatch"):
        assign_and_wait()
    assert_equal(x, before)


def test_an_index_on_another_device_than_a_late_leaf_stops_all_writes(device):
    x = TensorDict({"a": torch.zeros(2, device=device), "b": torch.zeros(2)}, (2,))
    with pytest.raises(RuntimeError, match="key 'b': expected an index on cpu, found kiln"):
        x[torch.tensor([0], device=device)] = 1
    assert x["a"].tolist() == [0, 0]


def test_an_array_is_no_operand():
    with pytest.raises(
        TypeError, match="expected a container, a Tensor or a number, found ndarray"
    ):
        sample("cpu") * np.ones(3)


def test_an_error_of_pytorchs_gets_the_path():
    x = sample("cpu")
    x[NB] = x[NB].transpose(0, 1).contiguous().transpose(0, 1)
    with pytest.raises(RuntimeError, match=r"key \('n', 'b'\): view size is not compatible"):
        x.view(-1)
    with pytest.raises(
        RuntimeError, match=r"key \('n', 'b'\): stack expects .* but got \[4, 3, 2\]"
    ):
        torch.stack([x, changed(x, NB, lambda b: b[..., :1])])


def test_a_users_own_exception_keeps_its_type():
    class Refusal(Exception):
        def __init__(self, code, reason):
            super().__init__(code, reason)

    def refuse(leaf):
        raise Refusal(3, "no")

    with pytest.raises(Refusal, match=r"key \('inner', 'vector'\)") as caught:
        samples.nested((2,)).apply(refuse)
    assert caught.value.args == (3, "no")


@pytest.mark.parametrize(
    ("field", "value"),
    [("vector", [1.0]), ("extras", 3), ("label", np.ones(4)), ("label", [torch.ones(4)])],
)
def test_a_field_that_would_silently_miss_operations_is_refused(field, value):
    x = state(sample("cpu"))
    before = leaves(x)
    with pytest.raises(TypeError, match=f"key '{field}': expected a Tensor"):
        setattr(x, field, value)
    assert leaves(x).keys() == before.keys()
    assert x.label == "state"
