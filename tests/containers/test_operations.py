"""Each operation equals PyTorch's on each leaf, in values and gradients.

The oracle never sees an event dimension: it applies the very same call to each plain tensor of the
batch shape that a leaf is made of, and stacks the results.
"""

import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.containers import samples
from tests.containers.samples import leaves, outline

pytestmark = pytest.mark.parametrize("rank", range(4))
examples = settings(
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
MAKERS = st.sampled_from([samples.nested, samples.state, samples.distribution, samples.empty])


def shapes(rank):
    return st.tuples(*[st.sampled_from([2, 1, 3, 4, 0])] * rank)


def dims(rank):
    return st.integers(-rank, rank - 1)


def as_tuple(results):
    return results if isinstance(results, (tuple, list)) else (results,)


def by_event(function, tensors, ranks):
    event = tensors[0].shape[ranks[0] :]
    if event.numel() == 0:
        plain = [each.flatten(rank).sum(-1) for each, rank in zip(tensors, ranks, strict=True)]
        return [each.new_empty((*each.shape, *event)) for each in as_tuple(function(*plain))]
    results = [
        as_tuple(function(*(each[(..., *position)] for each in tensors)))
        for position in np.ndindex(*event)
    ]
    return [
        torch.stack(parts, -1).reshape((*parts[0].shape, *event))
        for parts in zip(*results, strict=True)
    ]


def check(function, *containers):
    inputs = [leaves(each) for each in containers]
    sources = [tensor.requires_grad_() for each in inputs for tensor in each.values()]
    ranks = [each.ndim for each in containers]
    results = as_tuple(function(*containers))

    stand_ins = [torch.ones(each.shape, dtype=torch.float64) for each in containers]
    for result, plain in zip(results, as_tuple(function(*stand_ins)), strict=True):
        assert outline(result) == {
            path: (kind, (*plain.shape, *shape[ranks[0] :]))
            for path, (kind, shape) in outline(containers[0]).items()
        }

    actual_loss = expected_loss = torch.zeros((), requires_grad=True)
    for path in inputs[0]:
        wanted = by_event(function, [each[path] for each in inputs], ranks)
        for result, expected in zip(results, wanted, strict=True):
            actual = result[path]
            torch.testing.assert_close(actual, expected)
            if actual.numel():
                assert actual.requires_grad == expected.requires_grad
                weights = torch.randn(actual.shape)
                actual_loss = actual_loss + (actual * weights).sum()
                expected_loss = expected_loss + (expected * weights).sum()
    if sources:
        torch.testing.assert_close(
            torch.autograd.grad(actual_loss, sources, materialize_grads=True),
            torch.autograd.grad(expected_loss, sources, materialize_grads=True),
        )


@st.composite
def indices(draw, shape):
    """Index tensors and a mask's hits all have one length, so that they broadcast."""
    length = draw(st.integers(1, 3))
    start = draw(st.integers(0, len(shape)))
    skipped = range(start, draw(st.integers(start, len(shape))))
    items, dim = [], 0
    for end in (skipped.start, len(shape)):
        while dim < end:
            size, taken = shape[dim], 1
            kinds = (
                ["slice", "int", "tensor", "list", "matrix", "0-d", "mask"] if size else ["slice"]
            )
            kind = draw(st.sampled_from(kinds))
            position = st.integers(-size, size - 1) if size else None
            if kind == "mask":
                taken = draw(st.integers(1, end - dim))
                covered = shape[dim : dim + taken]
                hits = length if length <= math.prod(covered) else 1
                if 0 in covered:
                    continue
                item = (torch.randperm(math.prod(covered)) < hits).reshape(covered)
            elif kind == "slice":
                bound = st.none() | st.integers(-5, 5)
                item = slice(draw(bound), draw(bound), draw(st.sampled_from([None, 1, 2])))
            elif kind in ("int", "0-d"):
                item = draw(position) if kind == "int" else torch.tensor(draw(position))
            else:
                item = draw(st.lists(position, min_size=length, max_size=length))
                item = {"list": item, "tensor": torch.tensor(item), "matrix": torch.tensor([item])}[
                    kind
                ]
            items.append(item)
            dim += taken
        if ... not in [item for item in items if item is ...]:
            items.append(...)
            dim = skipped.stop
    if items[-1] is ... and draw(st.booleans()):
        items.pop()
    for extra in draw(st.lists(st.sampled_from([None, None, True]), max_size=2)):
        items.insert(draw(st.integers(0, len(items))), extra)
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


@settings(examples, max_examples=60)
@given(data=st.data(), make=MAKERS)
def test_indexing(rank, data, make):
    shape = data.draw(shapes(rank))
    index = data.draw(indices(shape))
    check(lambda x: x[index], make(shape))


@settings(examples, max_examples=40)
@given(data=st.data(), make=MAKERS, kind=st.sampled_from(["container", "tensor", "number"]))
def test_assignment(rank, data, make, kind):
    shape = data.draw(shapes(rank))
    index = data.draw(indices(shape))
    positions = torch.arange(math.prod(shape)).reshape(shape)[index]
    # Which of two values for one element stays is unspecified.
    is_unique = positions.unique().numel() == positions.numel()
    value_shape = data.draw(broadcasting_to(tuple(positions.shape))) if is_unique else ()

    def assign(target, value):
        target = target.clone()
        target[index] = value
        return target

    if kind == "container":
        check(assign, make(shape), make(value_shape))
    else:
        value = samples.leaf(*value_shape) if kind == "tensor" else 7
        check(lambda target: assign(target, value), make(shape))


@st.composite
def broadcasting_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, 1])) for size in kept)


@examples
@given(data=st.data(), make=MAKERS, name=st.sampled_from(["view", "reshape"]))
def test_view_and_reshape(rank, data, make, name):
    shape = data.draw(shapes(rank))
    new = [*data.draw(st.permutations(shape)), *[1] * data.draw(st.integers(0, 1))]
    if len(new) > 1 and data.draw(st.booleans()):
        new[:2] = [new[0] * new[1]]
    if new and 0 not in new[1:] and data.draw(st.booleans()):
        new[0] = -1
    arguments = new if new and data.draw(st.booleans()) else [new]
    check(lambda x: getattr(x, name)(*arguments), make(shape))


@examples
@given(data=st.data(), make=MAKERS)
def test_expand(rank, data, make):
    shape = data.draw(shapes(rank))
    kept = [data.draw(st.sampled_from([-1, 3 if size == 1 else size])) for size in shape]
    new = (*data.draw(shapes(data.draw(st.integers(0, 2)))), *kept)
    check(lambda x: x.expand(new), make(shape))


@examples
@given(data=st.data(), make=MAKERS)
def test_moving_adding_and_dropping_dimensions(rank, data, make):
    container = make(data.draw(shapes(rank)))
    order = [
        dim - rank * data.draw(st.booleans()) for dim in data.draw(st.permutations(range(rank)))
    ]
    check(lambda x: x.permute(order), container)
    added = data.draw(dims(rank + 1))
    check(lambda x: x.unsqueeze(added), container)
    check(lambda x: x.squeeze(), container)
    check(lambda x: x.squeeze(order[:2]), container)
    if rank:
        first, second = data.draw(dims(rank)), data.draw(dims(rank))
        check(lambda x: x.transpose(first, second), container)
        check(lambda x: torch.squeeze(x, first), container)
        check(lambda x: x.transpose(first, second).reshape(-1), container)


@examples
@given(data=st.data(), make=MAKERS)
def test_split_unbind_and_gather(rank, data, make):
    # These need a dimension to work on, so they are tested at ranks 1 to 4.
    shape = data.draw(shapes(rank + 1))
    container, dim = make(shape), data.draw(dims(rank + 1))
    size, cut = data.draw(st.integers(1, 5)), data.draw(st.integers(0, shape[dim]))
    check(lambda x: x.split(size, dim), container)
    check(lambda x: x.split([cut, shape[dim] - cut], dim), container)
    check(lambda x: x.unbind(dim), container)
    picked = [data.draw(st.integers(min(each, 1), each)) for each in shape]
    picked[dim] = size if shape[dim] else 0
    index = torch.randint(max(shape[dim], 1), picked)
    check(lambda x: x.gather(dim, index), container)


@examples
@given(data=st.data(), make=MAKERS, count=st.integers(1, 3))
def test_stack_and_cat(rank, data, make, count):
    shape, dim = data.draw(shapes(rank)), data.draw(st.integers(0, rank))
    given_dim = dim - (rank + 1) * data.draw(st.booleans())
    check(lambda *parts: torch.stack(parts, given_dim), *[make(shape) for _ in range(count)])
    parts = [make((*shape[:dim], length, *shape[dim:])) for length in data.draw(shapes(count))]
    check(lambda *parts: torch.cat(parts, dim=given_dim), *parts)


@examples
@given(data=st.data(), make=MAKERS)
def test_where(rank, data, make):
    operand_shapes = broadcasting_to(data.draw(shapes(rank)))
    condition = torch.rand(data.draw(operand_shapes)) < 0.5
    first, second = make(data.draw(operand_shapes)), make(data.draw(operand_shapes))
    check(lambda x, y: torch.where(condition, x, y), first, second)
    check(lambda x: torch.where(condition, 0.0, x), first)

    def above(x):
        return x > 1 if isinstance(x, torch.Tensor) else x.apply(above)

    check(lambda x, y: torch.where(above(x), x, y), first, second)


@settings(examples, max_examples=3)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "mod", "floordiv"])
@given(data=st.data())
def test_arithmetic(rank, name, data):
    def function(x, y):
        # PyTorch lacks derivatives of these.
        if name in ("mod", "floordiv"):
            x, y = (each if isinstance(each, float) else each.detach() for each in (x, y))
        return getattr(operator, name)(x, y)

    operand_shapes = broadcasting_to(data.draw(shapes(rank)))
    first, second = (samples.nested(data.draw(operand_shapes)) for _ in range(2))
    check(function, first, second)
    for operand in (1.5, np.float64(1.5), samples.leaf(*data.draw(operand_shapes))):
        check(lambda x, operand=operand: function(x, operand), first)
        check(lambda x, operand=operand: function(operand, x), first)


@settings(examples, max_examples=5)
@given(data=st.data(), make=st.sampled_from([samples.nested, samples.state]))
def test_operations_on_leaves(rank, data, make):
    shape = data.draw(shapes(rank))
    container, bound = make(shape), samples.leaf(*shape)
    casts = ("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool")
    for name in (*casts, "cpu", "clone", "detach", "contiguous", "neg", "sqrt", "log"):
        check(operator.methodcaller(name), container)
    check(lambda x: x.to(torch.float32), container)
    check(lambda x: x.to("cpu", dtype=torch.float32), container)
    check(lambda x: x.to(torch.zeros(1)), container)
    check(lambda x: abs(x - 1) + (-x).abs() + torch.sqrt(x), container)
    check(lambda x: x.clamp(0.8, 1.2), container)
    check(lambda x: x.clamp(max=1), container)
    check(lambda x: x.clamp(min=bound), container)
    check(lambda x, y: x.clamp(y, y + 0.2), container, make(shape))

    def applied(function):
        return lambda x, *rest: (
            function(x, *rest) if isinstance(x, torch.Tensor) else x.apply(function, *rest)
        )

    check(applied(torch.sin), container)
    check(applied(torch.lerp), container, make(shape), make(shape))


@settings(examples, max_examples=3)
@given(data=st.data())
def test_views_share_memory_and_copies_do_not(rank, data):
    container = samples.state(tuple(size + 1 for size in data.draw(shapes(rank))))

    def shares(other):
        pairs = zip(leaves(container).values(), leaves(other).values(), strict=True)
        return {a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in pairs}

    for view in (container[...], container[None][0], container.view(-1), container.detach()):
        assert shares(view) == {True}
    for copy in (container.clone(), container[None][[0]], torch.stack([container])):
        assert shares(copy) == {False}
