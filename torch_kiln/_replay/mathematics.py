"""Proxies for `math` and its functions, which would specialize on a dynamic number's value."""

import math
import types
from typing import Any

from torch_kiln._replay.numbers import Number

# From real numbers to a real number.
_FOLLOWED = {
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "fabs", "erf"),
    *("sin", "cos", "tan", "tanh", "atan", "atan2"),
}


class _Function:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self, *operands: Any) -> object:
        tapes = {each.tape for each in operands if type(each) is Number}
        if len(tapes) != 1 or not all(isinstance(each, int | float) for each in operands):
            return self.value(*operands)
        (tape,) = tapes
        result = self.value(*(each.value if type(each) is Number else each for each in operands))
        form = f"math.{self.value.__name__}({', '.join(['{}'] * len(operands))})"
        return tape.compute(form, result, *operands) if tape.is_open else result


class _Module:
    value = math

    def __getattr__(self, name: str) -> object:
        attribute = getattr(math, name)
        return _Function(attribute) if name in _FOLLOWED else attribute


def proxy_for(value: Any) -> _Function | _Module | None:
    if value is math:
        return _Module()
    is_of_math = type(value) is types.BuiltinFunctionType and value.__self__ is math
    return _Function(value) if is_of_math and value.__name__ in _FOLLOWED else None
