"""Whichever way a function reaches a Python value, the call after a change sees the new one."""

import array
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import threading
import types
import weakref

import numpy as np
import pytest
import torch

from tests.replay.twins import Pair, pure, replays
from tests.support import assert_same, count

pytestmark = pytest.mark.filterwarnings("ignore::torch_kiln.ReplayWarning")

SCALE = 2.0
WAYS = {}


def way(make):
    """`make` returns a function of a tensor, and another that changes what the first computes."""
    WAYS[make.__name__] = make
    return make


def setting(holder, name, value):
    return lambda: setattr(holder, name, value)


class Holder:
    def __init__(self, scale=2.0):
        self.scale = scale


@way
def a_global():
    return lambda x: x * SCALE, lambda: globals().update(SCALE=SCALE + 1)


@way
def a_global_that_hides_a_builtin():
    namespace = {}
    function = eval("lambda x: abs(x)", namespace)
    return function, lambda: namespace.update(abs=torch.neg)


@way
def a_closure():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda x: x * scale, change


@way
def a_default_argument():
    def function(x, scale=2.0, *, shift=1.0):
        return x * scale + shift

    return function, lambda: function.__kwdefaults__.update(shift=5.0)


@way
def an_attribute():
    holder = Holder()
    return lambda x: x * holder.scale, setting(holder, "scale", 3.0)


@way
def an_attribute_that_was_missing():
    holder = Holder()
    return lambda x: x * getattr(holder, "extra", 1.0), setting(holder, "extra", 3.0)


@way
def an_attribute_whose_name_is_data():
    holder, names = Holder(), ["depth_scale"]
    holder.depth_scale = 2.0
    return lambda x: x * getattr(holder, names[0]), setting(holder, "depth_scale", 3.0)


@way
def an_attribute_whose_name_is_computed():
    holder = types.SimpleNamespace(weight_0=1.0, weight_1=2.0)

    def function(x):
        return sum(x * getattr(holder, f"weight_{index}") for index in range(2))

    return function, setting(holder, "weight_1", 3.0)


@way
def all_attributes_as_keywords():
    options = types.SimpleNamespace(negative_slope=0.1)

    def function(x):
        return torch.nn.functional.leaky_relu(x - 9, **vars(options))

    return function, setting(options, "negative_slope", 0.5)


@way
def a_dataclass_as_a_dict():
    options = dataclasses.make_dataclass("Options", ["first_term", "second_term"])(1.0, 2.0)
    return (
        lambda x: x * sum(dataclasses.asdict(options).values()),
        setting(options, "second_term", 3.0),
    )


@way
def a_slot():
    holder = type("Slotted", (), {"__slots__": ("scale",)})()
    holder.scale = 2.0
    return lambda x: x * holder.scale, setting(holder, "scale", 3.0)


@way
def a_class_attribute():
    class Options:
        scale = 2.0

    options = Options()
    return lambda x: x * options.scale, setting(Options, "scale", 3.0)


@way
def a_class_attribute_that_an_instance_hides():
    class Options:
        scale = 2.0

    options = Options()
    return lambda x: x * options.scale, setting(options, "scale", 3.0)


@way
def a_class_attribute_that_a_subclass_hides():
    class Base:
        scale = 2.0

    class Options(Base):
        pass

    options = Options()
    return lambda x: x * options.scale, setting(Options, "scale", 3.0)


@way
def a_method():
    class Layer:
        def apply(self, x):
            return x.sin()

    layer = Layer()
    return lambda x: layer.apply(x), setting(Layer, "apply", lambda self, x: x.cos())


@way
def a_special_method():
    class Layer:
        def __call__(self, x):
            return x.sin()

    layer = Layer()
    return lambda x: layer(x), setting(Layer, "__call__", lambda self, x: x.cos())


@way
def a_static_method():
    class Layer:
        @staticmethod
        def apply(x):
            return x.sin()

    return lambda x: Layer.apply(x), setting(Layer, "apply", staticmethod(lambda x: x.cos()))


@way
def the_closure_of_a_special_method():
    holder = Holder()

    class Layer:
        def __call__(self, x):
            return x * holder.scale

    return Layer(), setting(holder, "scale", 3.0)


@way
def the_closure_of_a_property():
    holder = Holder()

    class Options:
        @property
        def twice(self):
            return 2 * holder.scale

    options = Options()
    return lambda x: x * options.twice, setting(holder, "scale", 3.0)


@way
def the_closure_of_an_autograd_function():
    holder = Holder()

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -holder.scale * gradient

    def function(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(Reverse.apply(x).square().sum(), x)

    return function, setting(holder, "scale", 3.0)


@way
def the_closure_of_a_context_manager():
    holder = Holder()

    @contextlib.contextmanager
    def scaled():
        yield holder.scale

    def function(x):
        with scaled() as scale:
            return x * scale

    return function, setting(holder, "scale", 3.0)


@way
def an_attribute_of_a_function():
    def function(x):
        return x * function.scale

    function.scale = 2.0
    return function, setting(function, "scale", 3.0)


@way
def an_attribute_that_a_tensor_lacked():
    tensor = torch.zeros(())
    return lambda x: x * getattr(tensor, "lr_scale", 1.0), setting(tensor, "lr_scale", 3.0)


@way
def a_module_that_is_imported_inside():
    def function(x):
        from tests.replay.test_python_state import SCALE as IMPORTED

        return x * IMPORTED

    return function, lambda: globals().update(SCALE=SCALE + 1)


@way
def a_module_without_a_file():
    settings = types.ModuleType("settings")
    settings.scale = 2.0
    return lambda x: x * settings.scale, setting(settings, "scale", 3.0)


@way
def a_builtin_operator():
    holder = Holder(torch.sin)
    return lambda x: holder.scale(x), setting(holder, "scale", torch.cos)


@way
def an_overload():
    holder = Holder(torch.ops.aten.sin.default)
    return lambda x: holder.scale(x), setting(holder, "scale", torch.ops.aten.cos.default)


@way
def a_partial():
    function = functools.partial(torch.add, other=2.0)
    return lambda x: function(x), lambda: function.keywords.update(other=3.0)


@way
def a_cached_function():
    holder = Holder(functools.cache(lambda: 2.0))
    return lambda x: x * holder.scale(), setting(holder, "scale", functools.cache(lambda: 3.0))


@way
def a_bound_method_of_a_dict():
    options = {"scale": 2.0}
    get = options.get
    return lambda x: x * get("scale"), lambda: options.update(scale=3.0)


@way
def an_enum():
    kind = enum.Enum("Kind", ["SIN", "COS"])
    holder = Holder(kind.SIN)
    return lambda x: x.sin() if holder.scale is kind.SIN else -x, setting(holder, "scale", kind.COS)


@way
def the_sign_of_a_zero():
    holder = Holder(0.0)
    return lambda x: 1 / (x * holder.scale), setting(holder, "scale", -0.0)


@way
def the_type_of_a_number():
    holder = Holder(2)
    return lambda x: x.long() * holder.scale, setting(holder, "scale", 2.0)


@way
def a_list_that_grows():
    terms = [1.0]
    return lambda x: x * sum(terms), lambda: terms.append(2.0)


@way
def a_set():
    names = {"sin"}
    return lambda x: x.sin() if "sin" in names else -x, lambda: names.symmetric_difference_update(
        {"sin", "cos"}
    )


@way
def a_set_of_objects():
    first, second = Holder(2.0), Holder(3.0)
    chosen = {first}
    return (
        lambda x: x * sum(each.scale for each in chosen),
        lambda: chosen.symmetric_difference_update({first, second}),
    )


@way
def the_order_of_a_dict():
    terms = collections.OrderedDict(a=1.0, b=2.0)
    return lambda x: x * next(iter(terms.values())), lambda: terms.move_to_end("a")


@way
def a_view_of_a_dict():
    terms = {"a": 1.0}
    values = terms.values()
    return lambda x: x * sum(values), lambda: terms.update(a=3.0)


@way
def a_read_only_dict():
    terms = {"a": 1.0}
    options = types.MappingProxyType(terms)
    return lambda x: x * options["a"], lambda: terms.update(a=3.0)


@way
def a_deque():
    recent = collections.deque([1.0, 2.0], maxlen=2)
    return lambda x: x * sum(recent), lambda: recent.append(5.0)


@way
def a_weak_reference():
    holder = Holder()
    reference = weakref.ref(holder)
    return lambda x: x * reference().scale, setting(holder, "scale", 3.0)


@way
def a_weak_proxy():
    holder = Holder()
    proxy = weakref.proxy(holder)
    return lambda x: x * proxy.scale, setting(holder, "scale", 3.0)


@way
def a_threads_own_value():
    local = threading.local()
    local.scale = 2.0
    return lambda x: x * local.scale, setting(local, "scale", 3.0)


@way
def a_context_variable():
    scale = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * scale.get(), lambda: scale.set(3.0)


@way
def an_array_of_the_standard_library():
    values = array.array("d", [2.0])
    return lambda x: x * values[0], lambda: values.__setitem__(0, 3.0)


@way
def a_numpy_array():
    values = np.ones(5, np.float32)
    return lambda x: x * torch.from_numpy(values).to(x.device), lambda: values.fill(3)


@way
def a_tensor_on_the_cpu():
    values = torch.ones(5)
    return lambda x: x * values.to(x.device), lambda: values.fill_(3)


@way
def a_number_in_a_tensor_on_the_cpu():
    scale = torch.tensor(2.0)
    return lambda x: x * scale, lambda: scale.numpy().fill(3)


@pytest.mark.parametrize("name", WAYS)
def test_the_next_call_sees_a_change(name):
    function, change = WAYS[name]()
    pair = Pair(function).warm_up()
    change()
    pair.settle()


@pytest.mark.parametrize("make", [np.ones, torch.ones], ids=["array", "tensor"])
def test_an_element_of_a_table_that_is_too_large_to_compare(make):
    table = make(2**19)
    pair = Pair(lambda x: x * float(table[7]))
    pair.run(6)
    table[7] = 3
    pair.run(2)


def test_a_change_that_is_taken_back_finds_its_recording_again():
    holder = Holder("sin")
    pair = Pair(lambda x: getattr(x, holder.scale)()).warm_up()
    holder.scale = "cos"
    pair.settle()
    with replays(4):
        for holder.scale in ("sin", "cos") * 2:
            pair.run()


def test_numbers_in_a_class_move_and_are_assigned():
    class Options:
        scale = latest = 0.5

    def function(x, number):
        Options.latest = number * 2
        return x * Options.scale

    with replays(0):
        moving, assigning = Pair(lambda x: x * Options.scale), pure(function)
        for turn in range(8):
            Options.scale = turn + 0.25
            moving.run()
            assigning(torch.ones(1).to("kiln"), turn + 0.5)
            assert Options.latest == 2 * turn + 1


def test_what_the_function_never_names_may_change():
    holder = Holder()
    holder.epochs_done = 0
    pair = Pair(lambda x: x * holder.scale).warm_up()
    with replays(3):
        for holder.epochs_done in range(3):
            pair.run()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collectors_callbacks_are_no_part_of_a_call(device, is_enabled):
    passes = 0

    def note(*_):
        nonlocal passes
        passes = passes + 1 if passes < 10**9 else 0

    def double(x):
        garbage = [[] for _ in range(4 * gc.get_threshold()[0])]
        return x * 2 if garbage else x

    function, x = pure(double), torch.ones(3)
    gc.callbacks.append(note)
    (gc.enable if is_enabled else gc.disable)()
    try:
        for _ in range(6):
            assert_same(function(x.to(device)), x * 2)
            assert gc.isenabled() == is_enabled
    finally:
        gc.callbacks.remove(note)
        gc.enable()
    assert count("ReplayedCall") == 3
