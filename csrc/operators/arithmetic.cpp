// Arithmetic, comparisons, logic and the elementary functions.
#include <array>
#include <limits>

#include "operators/pointwise.h"

namespace kiln {
namespace {

using enum Pointwise::Trait;

template <Prim kPrim>
Value one(In x) {
  return unary(kPrim, x[0]);
}

template <Prim kPrim>
Value two(In x) {
  return arithmetic(kPrim, x[0], x[1]);
}

template <Prim kPrim>
Value rounding(In x) {
  return x[0].is_floating() ? unary(kPrim, x[0]) : x[0];
}

template <Prim kPrim>
Value logical(In x) {
  return arithmetic(kPrim, x[0].to(DType::Bool), x[1].to(DType::Bool));
}

template <int kSign>
Value is_infinity(In x) {
  return equal(x[0].is_floating() ? x[0] : x[0].to(DType::Float),
               kSign * std::numeric_limits<double>::infinity());
}

Value alpha(In x) { return x[2].rounded_to(x.lowerer.node().promoted); }

Value sign(In x) {
  const DType dtype = x[0].dtype();
  if (dtype == DType::Bool) return x[0];
  return (x[0] > 0).to(dtype) - (x[0] < 0).to(dtype);
}

Value truncated_remainder(In x) {
  if (!x[0].is_floating()) x.lowerer.check(differs(x[1], 0));
  return x[0] % x[1];
}

// Whether flooring and truncating the quotient differ.
Value signs_differ(Value remainder, Value divisor) {
  return differs(remainder, 0) & differs(remainder < 0, divisor < 0);
}

Value floored_remainder(In x) {
  const Value remainder = truncated_remainder(x);
  return select(signs_differ(remainder, x[1]), remainder + x[1], remainder);
}

// Eager rounds each step of a bfloat16 or float16 quotient in ways that depend on its loop.
bool is_half_float(In x) { return x[0].dtype() != x.lowerer.node().promoted; }

// For floats it goes through the exact remainder, as Python does: 1 // 0.1 is 9.
Value floored_quotient(In x) {
  if (is_half_float(x)) return {};
  const Value remainder = truncated_remainder(x);
  const Value borrow = signs_differ(remainder, x[1]).to(x[0].dtype());
  const Value plain = x[0] / x[1];
  if (!x[0].is_floating()) return plain - borrow;
  const Value quotient = (x[0] - remainder) / x[1] - borrow;
  const Value floor = unary(Prim::Floor, quotient);
  const Value nearest = select(quotient - floor > 0.5, floor + 1, floor);
  const Value nonzero = select(equal(quotient, 0), arithmetic(Prim::CopySign, 0, plain), nearest);
  return select(equal(x[1], 0), plain, nonzero);
}

Value rounded_quotient(In x) {
  if (x.lowerer.text("rounding_mode") == "floor") return floored_quotient(x);
  if (x[0].is_floating()) return is_half_float(x) ? Value() : unary(Prim::Trunc, x[0] / x[1]);
  x.lowerer.check(differs(x[1], 0));
  return x[0] / x[1];
}

constexpr std::array kExponents{1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5};

Value power(In x) {
  const double exponent = x.lowerer.baked();
  if (exponent == 1) return x[0];
  if (exponent == 2) return square(x[0]);
  if (exponent == 3) return square(x[0]) * x[0];
  if (!x[0].is_floating()) return arithmetic(Prim::Pow, x[0], x[1]);
  if (exponent == -1) return 1 / x[0];
  if (exponent == -2) return 1 / square(x[0]);
  // Half takes eager's general path, which differs from a root at -0 and -infinity.
  if (x.lowerer.node().promoted != DType::Half) {
    if (exponent == 0.5) return sqrt(x[0]);
    if (exponent == -0.5) return 1 / sqrt(x[0]);
  }
  return arithmetic(Prim::Pow, x[0], x[1]);
}

// Starts from the nearer end, so that weights 0 and 1 give the ends exactly.
Value lerp(In x) {
  const Value is_small = abs(x[2]) < 0.5;
  return mul_add(select(is_small, x[2], x[2] - 1), x[1] - x[0], select(is_small, x[0], x[1]));
}

Value clamp_between(In x) {
  const Value raised = x[1] ? maximum(x[0], x[1]) : x[0];
  return x[2] ? minimum(raised, x[2]) : raised;
}

constexpr int kBitwise = OnIntegers | OnBool | Promotes;
constexpr int kDivision = OnNumbers | Promotes | Divides;

constexpr auto kArithmetic = std::to_array<Pointwise>({
    {"add", "xxp", OnAll | Promotes, [](In x) { return mul_add(x[1], alpha(x), x[0]); }},
    {"sub", "xxp", OnNumbers | Promotes | NoBoolOperand,
     [](In x) { return mul_add(x[1], -alpha(x), x[0]); }},
    {"rsub", "xxp", OnNumbers | Promotes | NoBoolOperand,
     [](In x) { return mul_add(x[0], -alpha(x), x[1]); }},
    {"mul", "xX", OnAll | Promotes, two<Prim::Mul>},
    {"div", "xX", ToFloat, two<Prim::Div>},
    {"div", "xXm", kDivision, rounded_quotient},
    {"floor_divide", "xX", kDivision, floored_quotient},
    {"remainder", "xx", kDivision, floored_remainder},
    {"fmod", "xx", kDivision, truncated_remainder},
    {"pow", "xy", OnFloats | OnIntegers | Promotes | NoBoolOperand, power,
     [](const Numbers& exponent) {
       return exponent.first >= 0 || c10::isFloatingType(exponent.common);
     },
     kExponents},
    {"addcmul", "xxxp", OnNumbers | Promotes, [](In x) { return x[0] + x[3] * x[1] * x[2]; }},
    {"addcdiv", "xxxp", OnFloats, [](In x) { return x[0] + x[3] * x[1] / x[2]; }},
    {"lerp.Tensor", "xxx", OnFloats, lerp},
    {"lerp", "xxp", OnFloats, lerp},
    {"maximum", "xx", OnAll | Promotes, two<Prim::Max>},
    {"minimum", "xx", OnAll | Promotes, two<Prim::Min>},
    {"clamp", "xyy", OnNumbers | Promotes, clamp_between},
    {"clamp_min.Tensor", "xy", OnAll | Promotes, two<Prim::Max>},
    {"clamp_max.Tensor", "xy", OnAll | Promotes, two<Prim::Min>},
    {"clamp_min", "xy", OnNumbers | Promotes, two<Prim::Max>},
    {"clamp_max", "xy", OnNumbers | Promotes, two<Prim::Min>},
    {"copysign", "xx", ToFloat, two<Prim::CopySign>},
    {"where", "cxx", OnAll | Promotes, [](In x) { return select(x[0], x[1], x[2]); }},

    {"neg", "x", OnNumbers, one<Prim::Neg>},
    {"abs", "x", OnNumbers, one<Prim::Abs>},
    {"sign", "x", OnAll, sign},
    {"sgn", "x", OnAll, sign},
    {"floor", "x", OnNumbers, rounding<Prim::Floor>},
    {"ceil", "x", OnNumbers, rounding<Prim::Ceil>},
    {"trunc", "x", OnNumbers, rounding<Prim::Trunc>},
    {"round", "x", OnNumbers, rounding<Prim::Round>},
    {"frac", "x", OnFloats, [](In x) { return x[0] - unary(Prim::Trunc, x[0]); }},
    {"reciprocal", "x", ToFloat, [](In x) { return 1 / x[0]; }},
    {"sqrt", "x", ToFloat, one<Prim::Sqrt>},
    {"rsqrt", "x", ToFloat, [](In x) { return 1 / sqrt(x[0]); }},
    {"exp", "x", ToFloat, one<Prim::Exp>},
    {"expm1", "x", ToFloat, one<Prim::Expm1>},
    {"log", "x", ToFloat, one<Prim::Log>},
    {"log1p", "x", ToFloat, one<Prim::Log1p>},
    {"tanh", "x", ToFloat, one<Prim::Tanh>},
    {"erf", "x", ToFloat, one<Prim::Erf>},
    {"sin", "x", ToFloat, one<Prim::Sin>},
    {"cos", "x", ToFloat, one<Prim::Cos>},

    {"eq", "xx", ToBool, [](In x) { return equal(x[0], x[1]); }},
    {"ne", "xx", ToBool, [](In x) { return differs(x[0], x[1]); }},
    {"lt", "xx", ToBool, [](In x) { return x[0] < x[1]; }},
    {"le", "xx", ToBool, [](In x) { return x[0] <= x[1]; }},
    {"gt", "xx", ToBool, [](In x) { return x[0] > x[1]; }},
    {"ge", "xx", ToBool, [](In x) { return x[0] >= x[1]; }},
    {"isnan", "x", ToBool, [](In x) { return is_nan(x[0]); }},
    {"isposinf", "x", ToBool, is_infinity<1>},
    {"isneginf", "x", ToBool, is_infinity<-1>},
    {"logical_not", "x", ToBool, [](In x) { return equal(x[0], 0); }},
    {"logical_and", "xx", ToBool, logical<Prim::And>},
    {"logical_or", "xx", ToBool, logical<Prim::Or>},
    {"logical_xor", "xx", ToBool, logical<Prim::Xor>},
    {"bitwise_not", "x", OnIntegers | OnBool, one<Prim::Not>},
    {"bitwise_and", "xx", kBitwise, two<Prim::And>},
    {"bitwise_or", "xx", kBitwise, two<Prim::Or>},
    {"bitwise_xor", "xx", kBitwise, two<Prim::Xor>},
});

}  // namespace

std::span<const Pointwise> arithmetic_operators() { return kArithmetic; }

}  // namespace kiln
