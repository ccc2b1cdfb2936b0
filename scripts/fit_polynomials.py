"""Fit the polynomials of the vector math functions, and print them as a C++ header.

python scripts/fit_polynomials.py | clang-format --assume-filename=x.h > csrc/codegen/polynomials.h
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from mpmath import mp, mpf  # type: ignore[import-untyped]

FLOAT_BITS = 24
DOUBLE_BITS = 53
GRID_POINTS = 600
MAX_EXCHANGES = 100
REFITS = 4

Function = Callable[[mpf], mpf]


@dataclass(frozen=True)
class Problem:
    """Find the polynomial P that minimises the largest weight(x) * |P(x) - target(x)|."""

    formula: str
    target: Function
    weight: Function
    low: mpf
    high: mpf


def alternating_peaks(errors: list[mpf], level: mpf, count: int) -> list[int]:
    """Return the positions of `count` errors of alternating sign, none smaller than `level`."""

    def size(index: int) -> mpf:
        return abs(errors[index])

    large = [index for index in range(len(errors)) if size(index) >= level * 0.999999]
    runs = groupby(large, key=lambda index: errors[index] > 0)
    peaks = [max(run, key=size) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if size(peaks[0]) < size(peaks[-1]) else -1)
    return peaks


def remez(xs: list[mpf], ys: list[mpf], weights: list[mpf], terms: int) -> list[mpf]:
    """Return the best coefficients on a grid, starting with the constant term."""
    peaks = [(2 * k + 1) * len(xs) // (2 * terms + 2) for k in range(terms + 1)]
    for _ in range(MAX_EXCHANGES):
        rows = [
            [xs[i] ** power for power in range(terms)] + [(-1) ** k / weights[i]]
            for k, i in enumerate(peaks)
        ]
        *coefficients, level = mp.lu_solve(rows, [ys[i] for i in peaks])
        errors = weighted_errors(coefficients, xs, ys, weights)
        if max(map(abs, errors)) <= abs(level) * 1.001:
            return list(coefficients)
        peaks = alternating_peaks(errors, abs(level), terms + 1)
    raise ArithmeticError("the Remez exchange did not converge")


def weighted_errors(
    coefficients: list[mpf], xs: list[mpf], ys: list[mpf], weights: list[mpf]
) -> list[mpf]:
    def evaluate(x: mpf) -> mpf:
        total = mpf(0)
        for coefficient in reversed(coefficients):
            total = total * x + coefficient
        return total

    return [w * (evaluate(x) - y) for x, y, w in zip(xs, ys, weights, strict=True)]


def rounded(value: mpf, bits: int) -> mpf:
    with mp.workprec(bits):
        return +value


def fit(
    problem: Problem, terms: int, bits: int, constant: int | None = None
) -> tuple[list[mpf], mpf]:
    """Return coefficients of `bits` bits, and their largest weighted error.

    The first few are rounded one at a time, so that the later ones make up for the earlier.
    """
    middle, radius = (problem.high + problem.low) / 2, (problem.high - problem.low) / 2
    xs = [middle - radius * mp.cospi((i + 0.5) / mpf(GRID_POINTS)) for i in range(GRID_POINTS)]
    ys = [problem.target(x) for x in xs]
    weights = [problem.weight(x) for x in xs]

    coefficients: list[mpf] = []
    rest, rest_weights = ys, weights
    for power in range(min(REFITS, terms - 1)):
        if power == 0 and constant is not None:
            coefficient = mpf(constant)
        else:
            coefficient = rounded(remez(xs, rest, rest_weights, terms - power)[0], bits)
        coefficients.append(coefficient)
        rest = [(y - coefficient) / x for x, y in zip(xs, rest, strict=True)]
        rest_weights = [w * abs(x) for x, w in zip(xs, rest_weights, strict=True)]
    last = remez(xs, rest, rest_weights, terms - len(coefficients))
    coefficients += [rounded(coefficient, bits) for coefficient in last]
    return coefficients, max(map(abs, weighted_errors(coefficients, xs, ys, weights)))


def split(value: mpf, part_bits: list[int]) -> list[mpf]:
    """Return numbers of the given lengths whose sum is close to `value`."""
    parts: list[mpf] = []
    for bits in part_bits:
        parts.append(rounded(value - sum(parts), bits))
    return parts


def exp_problem() -> Problem:
    reach = mp.ln2 / 2 * 1.001
    return Problem("exp(r) = P(r)", mp.exp, lambda r: mp.exp(-r), -reach, reach)


def exp2_problem() -> Problem:
    reach = mpf(0.501)
    return Problem("2^r = P(r)", lambda r: 2**r, lambda r: 2**-r, -reach, reach)


def expm1_problem() -> Problem:
    reach = exp_problem().high
    return Problem(
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        -reach,
        reach,
    )


def log_problem() -> Problem:
    reach = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1) * 1.001
    return Problem(
        "2 atanh(s) = 2s + s^3 P(s^2)",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
        mpf(0),
        reach**2,
    )


def log_tail_problem() -> Problem:
    whole = log_problem()
    return Problem(
        "2 atanh(s) = 2s + s^3 (2/3 + s^2 P(s^2))",
        lambda z: (whole.target(z) - mpf(2) / 3) / z,
        lambda z: z**2 / 2,
        whole.low,
        whole.high,
    )


def erf_problem(high: int, bits: int) -> Problem:
    # The floor on the weight keeps the exponent close enough for erf(high) to round to 1.
    return Problem(
        "erfc(x) = exp(x P(x))",
        lambda x: mp.log(mp.erfc(x)) / x,
        lambda x: x * max(mp.erfc(x) / mp.erf(x), mpf(2) ** (2 - bits)),
        mpf(0),
        mpf(high),
    )


def normal_tail_problem() -> Problem:
    def tail(x: mpf) -> mpf:
        return mp.erfc(x / mp.sqrt(2)) / 2

    # The error is relative to 1 - tail(x), which is near 1.
    return Problem(
        "erfc(x / sqrt(2)) = 2^(x P(x))",
        lambda x: mp.log(2 * tail(x), 2) / x,
        lambda x: x * mp.ln2 * max(tail(x) / (1 - tail(x)), mpf(2) ** -27),
        mpf(0),
        mpf(6),
    )


def sin_problem(reach: mpf) -> Problem:
    return Problem(
        "sin(r) = r + r^3 P(r^2)",
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sinc(mp.sqrt(z)),
        mpf(0),
        reach**2,
    )


def cos_problem(reach: mpf) -> Problem:
    return Problem(
        "cos(r) = 1 + r^2 P(r^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        mpf(0),
        reach**2,
    )


def array(name: str, comment: str, values: list[mpf]) -> str:
    numbers = ", ".join(repr(float(value)) for value in values)
    return f"// {comment}\ninline constexpr std::array {name}{{{numbers}}};\n"


def two_over_pi(words: int) -> str:
    with mp.workprec(64 * words + 64):
        bits = int(mp.ldexp(2 / mp.pi, 64 * (words - 1)))
    numbers = ", ".join(f"{bits >> 64 * at & 2**64 - 1:#018x}" for at in reversed(range(words)))
    declaration = f"inline constexpr std::array<uint64_t, {words}> kTwoOverPiWords"
    return f"// 2/pi in base 2^64, from its integer part on\n{declaration}{{{numbers}}};\n"


def polynomial(
    name: str, problem: Problem, terms: int, bits: int, constant: int | None = None
) -> str:
    coefficients, error = fit(problem, terms, bits, constant)
    return array(
        name, f"{problem.formula}, with a relative error of {float(error):.1e}", coefficients
    )


def definitions() -> Iterator[str]:
    yield polynomial("kExpFloat", exp_problem(), 6, FLOAT_BITS, constant=1)
    yield polynomial("kExpDouble", exp_problem(), 12, DOUBLE_BITS, constant=1)
    yield polynomial("kExpForPow", exp_problem(), 8, DOUBLE_BITS, constant=1)
    yield polynomial("kExp2Float", exp2_problem(), 6, FLOAT_BITS, constant=1)
    yield polynomial("kExpm1Float", expm1_problem(), 5, FLOAT_BITS)
    yield polynomial("kExpm1Double", expm1_problem(), 10, DOUBLE_BITS)
    yield polynomial("kLogFloat", log_problem(), 3, FLOAT_BITS)
    yield polynomial("kLogDouble", log_problem(), 7, DOUBLE_BITS)
    yield polynomial("kLogForPow", log_problem(), 4, DOUBLE_BITS)
    yield polynomial("kLogForDoublePow", log_tail_problem(), 7, DOUBLE_BITS)
    yield polynomial("kErfFloat", erf_problem(4, FLOAT_BITS), 8, FLOAT_BITS)
    yield polynomial("kErfDouble", erf_problem(6, DOUBLE_BITS), 23, DOUBLE_BITS)
    yield polynomial("kNormalTailFloat", normal_tail_problem(), 7, FLOAT_BITS)

    # In float, the count of quarter turns in an angle near 2^20 can be off by 0.06 before rounding.
    float_reach, double_reach = mp.pi / 2 * 0.57, mp.pi / 2 * 0.501
    yield polynomial("kSinFloat", sin_problem(float_reach), 3, FLOAT_BITS)
    yield polynomial("kSinDouble", sin_problem(double_reach), 6, DOUBLE_BITS)
    yield polynomial("kCosFloat", cos_problem(float_reach), 4, FLOAT_BITS)
    yield polynomial("kCosDouble", cos_problem(double_reach), 7, DOUBLE_BITS)

    short = "in parts, of which all but the last have exact products with integers below"
    yield array("kLn2Float", f"ln(2) {short} 2^8", split(+mp.ln2, [16, FLOAT_BITS]))
    yield array("kLn2Double", f"ln(2) {short} 2^11", split(+mp.ln2, [42, DOUBLE_BITS]))
    yield array("kHalfPiShort", f"pi/2 {short} 2^20", split(mp.pi / 2, [33, 33, 33, DOUBLE_BITS]))
    yield array("kHalfPiFloat", "pi/2 as three floats", split(mp.pi / 2, [FLOAT_BITS] * 3))
    yield array("kHalfPiDouble", "pi/2 as three doubles", split(mp.pi / 2, [DOUBLE_BITS] * 3))
    yield array("kTwoThirds", "2/3 as two doubles", split(mpf(2) / 3, [DOUBLE_BITS] * 2))
    yield two_over_pi(20)


def main() -> None:
    mp.dps = 80
    print("// Generated by scripts/fit_polynomials.py. Coefficients start with the constant term.")
    print("#pragma once\n\n#include <array>\n#include <cstdint>\n")
    print("namespace kiln::codegen::polynomials {\n")
    print("// NOLINTBEGIN(modernize-use-std-numbers): near a constant is not that constant\n")
    for definition in definitions():
        print(definition)
    print("// NOLINTEND(modernize-use-std-numbers)\n\n}  // namespace kiln::codegen::polynomials")


if __name__ == "__main__":
    main()
