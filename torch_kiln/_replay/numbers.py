"""Dynamic numbers, which may change between calls.

While a call is observed, proxies log the arithmetic and the comparisons that it applies to them.
That tape becomes a function which a replay runs.
"""

import collections
import gc
import math
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torch_kiln._extension import core

_Real = int | float

_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_UNARY = {"neg": "-{}", "pos": "+{}", "abs": "abs({})"}
# These consume the value, so the recording is specialized on it.
_CONVERSIONS: dict[str, Callable[..., object]] = {
    "int": int,
    "index": operator.index,
    "complex": complex,
    "round": round,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "hash": hash,
    "repr": repr,
    "str": str,
    "format": format,
    "invert": operator.invert,
    "divmod": divmod,
    "rdivmod": lambda value, other: divmod(other, value),
}
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
# They call float() on a number only to compute with it.
_CONVERT_TO_PASS_ON = {"_clip_grads_with_norm_"}
# Operators check their scalars against these, and their gradients have special cases there.
_THRESHOLDS = (0, 1)


def text_of(value: Any) -> str:
    if type(value) is Number:
        return value.name
    return f"({(float(value) if isinstance(value, float) else int(value))!r})"


class Tape:
    def __init__(self) -> None:
        self.is_open = True
        self.source_count = 0
        self.lines: dict[str, str] = {}  # from an expression to its statement, in order
        self.passed: dict[str, _Real] = {}  # to operators, by name
        self.uses: dict[int, str] = {}  # the first line at which each source mattered
        self.specialized: dict[int, str] = {}  # and the first at which its exact value did
        self.suspects: set[int] = set()  # went to an operator that may do anything with them
        self._names: dict[str, str] = {}
        self._proxies: list[weakref.ref[Number]] = []

    def _make(self, name: str, value: _Real, sources: frozenset[int]) -> "Number":
        number = Number(self, name, value, sources)
        self._proxies.append(weakref.ref(number))
        return number

    def add_source(self, value: _Real) -> "Number":
        index = self.source_count
        self.source_count += 1
        return self._make(f"s{index}", value, frozenset([index]))

    def compute(self, form: str, value: _Real, *operands: object) -> "Number":
        expression = form.format(*map(text_of, operands))
        name = self._names.setdefault(expression, f"v{len(self._names)}")
        self.lines[expression] = f"{name} = {expression}"
        sources = (each.sources for each in operands if type(each) is Number)
        return self._make(name, value, frozenset().union(*sources))

    def use(self, *numbers: object) -> None:
        for number in numbers:
            if type(number) is Number and not number.sources <= self.uses.keys():
                self.uses = dict.fromkeys(number.sources, core.user_line()) | self.uses

    def require(self, form: str, outcome: bool, *operands: object) -> bool:
        self.use(*operands)
        condition = form.format(*map(text_of, operands))
        self.lines[condition] = f"if {'not ' * outcome}({condition}): return None"
        return outcome

    def specialize(self, number: "Number") -> None:
        self.require("{} == {}", True, number, number.value)
        self.specialized = dict.fromkeys(number.sources, core.user_line()) | self.specialized

    def pass_on(self, number: "Number", is_only_operand: bool) -> None:
        """Passes it to an operator, which may branch on it unless it is known not to."""
        self.use(number)
        if not is_only_operand:
            if not isinstance(number.value, float):
                self.specialize(number)
                return
            self.suspects |= number.sources
            for threshold in _THRESHOLDS:
                self.require("{} < {}", number.value < threshold, number, threshold)
                self.require("{} > {}", number.value > threshold, number, threshold)
        self.passed[number.name] = number.value

    def close(self) -> None:
        """Proxies that the call has stored become plain numbers, except those in tuples."""
        self.is_open = False
        strays = [number for reference in self._proxies if (number := reference()) is not None]
        for holder in gc.get_referrers(*strays) if strays else ():
            if holder is not strays:
                self._take_back(holder)

    def _take_back(self, holder: Any) -> None:
        def is_ours(value: object) -> bool:
            return type(value) is Number and value.tape is self

        if isinstance(holder, types.CellType):
            holder.cell_contents = holder.cell_contents.value
        elif isinstance(holder, set):
            for number in list(filter(is_ours, holder)):
                holder.remove(number)
                holder.add(number.value)
        elif isinstance(holder, list | dict | collections.deque):
            entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for key, value in list(entries):
                if is_ours(value):
                    holder[key] = value.value
        elif type(holder).__dictoffset__ != 0:
            self._take_back(vars(holder))


def make_function(
    source_count: int, lines: Iterable[str], results: Sequence[str]
) -> Callable[..., object]:
    """It returns None if a condition fails. The text holds nothing but numbers and operators."""
    text = "\n".join(
        (
            f"def compute({', '.join(f's{index}' for index in range(source_count))}):",
            "  try:",
            *(f"    {line}" for line in lines),
            f"    return ({''.join(f'{result}, ' for result in results)})",
            "  except (ArithmeticError, TypeError, ValueError):",
            "    return None",
        )
    )
    namespace: dict[str, Any] = {
        "inf": math.inf,
        "nan": math.nan,
        "math": math,
        "to_float32": core.to_float32,
    }
    exec(compile(text, "<numbers of a replayed call>", "exec"), namespace)
    compute: Callable[..., object] = namespace.pop("compute")
    return compute


class Number:
    """It is not a subclass of its type, because C code could then read its value undetected."""

    __slots__ = ("__weakref__", "name", "sources", "tape", "value")

    def __init__(self, tape: Tape, name: str, value: _Real, sources: frozenset[int]) -> None:
        self.tape = tape
        self.name = name
        self.value = value
        self.sources = sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        if self.tape.is_open:
            self.tape.specialize(self)
        return self.value

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self.value, name)
        self.fixed()
        return attribute

    def __bool__(self) -> bool:
        return self.tape.require("{}", bool(self.value), self)

    def __float__(self) -> float:
        if sys._getframe(1).f_code.co_name in _CONVERT_TO_PASS_ON:
            self.tape.pass_on(self, is_only_operand=True)
            return float(self.value)
        return float(self.fixed())

    def __array__(self, dtype: object = None, copy: object = None) -> object:
        return sys.modules["numpy"].array(self.fixed(), dtype)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self.value), (self.fixed(),)

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        kinds: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        return call_with_values(function, args, kwargs or {})


def _binary(name: str, is_reflected: bool) -> Callable[[Number, object], object]:
    apply = getattr(operator, f"__{name}__")

    def method(self: Number, other: Any) -> object:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        tape = self.tape
        operands = (other, self) if is_reflected else (self, other)
        is_known = other.tape is tape if type(other) is Number else isinstance(other, int | float)
        if tape.is_open and is_known and name not in _BITWISE:
            result = apply(*(each.value if type(each) is Number else each for each in operands))
            if name in _COMPARISONS:
                return tape.require(f"{{}} {_COMPARISONS[name]} {{}}", bool(result), *operands)
            if name == "pow" and all(isinstance(each, int) for each in operands):
                # The result's type depends on it.
                tape.require("{} < 0", isinstance(result, float), operands[1])
            if isinstance(result, int | float):
                return tape.compute(f"{{}} {_ARITHMETIC[name]} {{}}", result, *operands)
        return apply(*(each.fixed() if type(each) is Number else each for each in operands))

    return method


def _unary(name: str) -> Callable[[Number], object]:
    def method(self: Number) -> object:
        result = getattr(operator, name)(self.value)
        return self.tape.compute(_UNARY[name], result, self) if self.tape.is_open else result

    return method


def _conversion(convert: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *rest: convert(self.fixed(), *rest)


def _define_operators() -> None:
    for name in (*_ARITHMETIC, *_BITWISE, *_COMPARISONS):
        setattr(Number, f"__{name}__", _binary(name, is_reflected=False))
        if name not in _COMPARISONS:
            setattr(Number, f"__r{name}__", _binary(name, is_reflected=True))
    for name in _UNARY:
        setattr(Number, f"__{name}__", _unary(name))
    for name, convert in _CONVERSIONS.items():
        setattr(Number, f"__{name}__", _conversion(convert))


_define_operators()

# Their numbers are operands and nothing else, in their gradients too. Names are without underscores
# at the ends, and without the prefixes of the forms for lists.
_COMPUTING = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "mul", "rmul", "imul", "multiply"),
    *("div", "divide", "truediv", "rtruediv", "rdiv", "itruediv", "true_divide"),
    *("addcmul", "addcdiv", "lerp", "clamp", "clip", "clamp_min", "clamp_max", "where"),
    *("fill", "full", "full_like", "new_full", "scalar_tensor", "masked_fill", "index_fill"),
    *("lt", "le", "gt", "ge", "eq", "ne", "adam", "adamw", "sgd", "adagrad"),
}
# The shapes of their results depend on real numbers.
_SIZING = ("arange", "range", "interpolate", "upsample", "fractional_max_pool")


def _map_numbers(change: Callable[[Number], object], value: Any) -> Any:
    kind = type(value)
    if kind is Number:
        return change(value)
    if kind is slice:
        return slice(*_map_numbers(Number.fixed, (value.start, value.stop, value.step)))
    if kind in (tuple, list):
        changed = [_map_numbers(change, each) for each in value]
        return value if all(map(operator.is_, changed, value)) else kind(changed)
    return (
        {key: _map_numbers(change, each) for key, each in value.items()} if kind is dict else value
    )


def call_with_values(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls one of PyTorch's functions, whose arguments may hold proxies."""
    name = (
        getattr(function, "__name__", "").strip("_").removeprefix("foreach_").removeprefix("fused_")
    )
    if function is torch.broadcast_tensors:
        # torch.distributions mistakes a proxy for a tensor.
        like: Any = next((each for each in args if isinstance(each, torch.Tensor)), torch.empty(()))
        args = tuple(like.new_full((), each) if type(each) is Number else each for each in args)
    elif name in ("tensor", "as_tensor") and len(args) == 1 and type(args[0]) is Number:
        if type(args[0].value) in (int, float):
            return call_with_values(torch.full, ((), *args), kwargs)
        args = (args[0].fixed(),)  # NumPy's numbers bring their dtype
    elif name == "setitem" and type(args[2]) is Number:
        args = (*_map_numbers(Number.fixed, args[:2]), args[2])
        name = "fill"
    elif name in ("full", "new_full", "index_fill") and len(args) > 1:
        # The numbers before the last are sizes or dimensions.
        last = len(args) if {"fill_value", "value"} & kwargs.keys() else -1
        args = (*_map_numbers(Number.fixed, args[:last]), *args[last:])

    passed = []

    def unwrap(number: Number) -> _Real:
        if number.tape.is_open:
            number.tape.pass_on(number, name in _COMPUTING)
            passed.append(number)
        return number.value

    result = function(*_map_numbers(unwrap, args), **_map_numbers(unwrap, kwargs))
    # The script does not show what a CPU operator computes from a number.
    if passed and (
        name.startswith(_SIZING) or not _is_on_device(args if result is None else result)
    ):
        for number in passed:
            number.fixed()
    return result


def _is_on_device(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_on_device, value))
    return isinstance(value, torch.Tensor) and not value.is_cpu
