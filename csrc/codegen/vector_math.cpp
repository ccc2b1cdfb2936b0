#include "codegen/vector_math.h"

#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/MDBuilder.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "codegen/lanes.h"
#include "codegen/polynomials.h"
#include "codegen/slow_paths.h"

namespace kiln::codegen {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;
using Numbers = std::span<const double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
// Well past where exp overflows and underflows.
constexpr double kFloatExpLimit = 120;
constexpr double kDoubleExpLimit = 800;

Numbers for_type(Lanes x, Numbers for_float, Numbers for_double) {
  return x.is_double() ? for_double : for_float;
}

// x - n * c, for a constant c given as a sum of parts whose products with n lose nothing.
Lanes subtract_multiple(Lanes x, Lanes n, Numbers parts) {
  for (const double part : parts) {
    x = mul_add(n, -part, x);
  }
  return x;
}

Lanes subtract_ln2(Lanes x, Lanes n) {
  return subtract_multiple(x, n, for_type(x, polynomials::kLn2Float, polynomials::kLn2Double));
}

Lanes power_of_two(Lanes biased_exponent, Lanes like) {
  return (biased_exponent << like.mantissa_bits()).as_floats();
}

// x * 2^n, where the low bits of n have twice the exponent's bias added. 2^n may be out of range,
// so it comes as two factors. The last product then overflows, or rounds to a denormal, by itself.
Lanes scale_widely(Lanes x, const Rounded& n) {
  const Lanes half = n.low_bits >> 1;
  return x * power_of_two(half, x) * power_of_two(n.low_bits - half, x);
}

// The same bits from one instruction of AVX-512, for a register of floats.
Lanes scale_at_once(Lanes x, const Rounded& n) {
  constexpr int kCurrentRounding = 4;
  llvm::IRBuilder<>& builder = x.builder();
  return {builder,
          builder.CreateIntrinsic(llvm::Intrinsic::x86_avx512_mask_scalef_ps_512, {},
                                  {x.value(), n.value.value(), x.value(), builder.getInt16(-1),
                                   builder.getInt32(kCurrentRounding)})};
}

// For |r| <= ln(2) / 2.
Lanes expm1_near_zero(Lanes r) {
  const Lanes tail =
      polynomial(r, for_type(r, polynomials::kExpm1Float, polynomials::kExpm1Double));
  return mul_add(r * r, tail, r);
}

// exp(x) = scale * (1 + excess)
struct ExpFactors {
  Lanes scale;
  Lanes excess;
};

// For small |x|. Taking ln(2) in one part moves x by under an ulp, which tanh and erf flatten.
ExpFactors rough_exp_factors(Lanes x) {
  const Rounded n = round_product(x, log2e, x.exponent_bias());
  return {.scale = power_of_two(n.low_bits, x),
          .excess = expm1_near_zero(mul_add(n.value, -ln2, x))};
}

// x = 2^exponent * (1 + fraction), with 1 + fraction between sqrt(1/2) and sqrt(2)
struct LogTerms {
  Lanes exponent;
  Lanes fraction;
};

LogTerms split_bits(Lanes bits) {
  const Lanes x = bits.as_floats();
  const Lanes above_lowest = bits - x.like(std::numbers::sqrt2 / 2).bits();
  const Lanes exponent = above_lowest.signed_shift_right(x.mantissa_bits());
  // Only AVX-512 converts 64-bit integers in one instruction.
  return {.exponent = x.is_double() ? exponent.to_width(32).to_double() : exponent.to_float(),
          .fraction = (bits - (exponent << x.mantissa_bits())).as_floats() - 1};
}

// The bits of x, where a denormal gets a full mantissa and an exponent field of zero or less.
Lanes normalized_bits(Lanes x) {
  const int shift = x.mantissa_bits();
  const Lanes scaled = (x * std::ldexp(1, shift)).bits() - std::ldexp(shift, shift);
  const Lanes is_denormal = x < std::ldexp(1, 1 - x.exponent_bias());
  return x.unless(is_denormal, scaled.as_floats()).bits();
}

// With s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s * (f - s^2 * P(s^2)). The leading term is
// exact, so the division's error hardly counts.
Lanes log_of_terms(const LogTerms& terms, Numbers coefficients) {
  const Lanes f = terms.fraction;
  const Lanes s = f / (f + 2);
  const Lanes square = s * s;
  const Lanes log_fraction = mul_add(s, mul_add(square, polynomial(square, coefficients), -f), f);
  return mul_add(terms.exponent, ln2, log_fraction);
}

Lanes log_of_bits(Lanes bits) {
  const LogTerms terms = split_bits(bits);
  return log_of_terms(terms,
                      for_type(terms.fraction, polynomials::kLogFloat, polynomials::kLogDouble));
}

// `finite` where x is positive and finite, and log(x) elsewhere.
Lanes with_log_limits(Lanes finite, Lanes x) {
  const Lanes result = finite.unless(x.equals(0), -kInfinity).unless(x.equals(kInfinity), x);
  // All ones is a NaN, and cheaper to merge than any other.
  return (result.bits() | -(~(x >= 0)).to_width(x.is_double() ? 64 : 32)).as_floats();
}

// `usual`, with the result of `slow` in the lanes where `mask` is set, which is rare.
Lanes unless_rare(Lanes usual, Lanes mask, llvm::function_ref<Lanes()> slow) {
  llvm::IRBuilder<>& builder = usual.builder();
  llvm::BasicBlock* before = builder.GetInsertBlock();
  auto* rare = llvm::BasicBlock::Create(builder.getContext(), "rare", before->getParent());
  auto* join = llvm::BasicBlock::Create(builder.getContext(), "rare.join", before->getParent());
  // The unused lanes of a loop's tail may be poison, which must not decide a branch.
  builder.CreateCondBr(builder.CreateOrReduce(builder.CreateFreeze(mask.value())), rare, join,
                       llvm::MDBuilder(builder.getContext()).createUnlikelyBranchWeights());

  builder.SetInsertPoint(rare);
  const Lanes patched = usual.unless(mask, slow());
  llvm::BasicBlock* rare_end = builder.GetInsertBlock();
  builder.CreateBr(join);

  builder.SetInsertPoint(join);
  llvm::PHINode* result = builder.CreatePHI(usual.value()->getType(), 2);
  result->addIncoming(usual.value(), before);
  result->addIncoming(patched.value(), rare_end);
  return {builder, result};
}

// Up to here, the parts of pi/2 leave an accurate remainder.
constexpr double kLargestInlineAngle = 0x1p20;

Lanes subtract_quarter_turns(Lanes angle, Lanes turns, Features features) {
  if (features.has_fma) {
    // An FMA's product is exact however many bits its factors have.
    return subtract_multiple(
        angle, turns, for_type(angle, polynomials::kHalfPiFloat, polynomials::kHalfPiDouble));
  }
  const Lanes rest =
      subtract_multiple(angle.to_double(), turns.to_double(), polynomials::kHalfPiShort);
  return angle.is_double() ? rest : rest.to_float();
}

// sin(r + turns * pi/2), for |r| up to a little over pi/4. Only the low two bits of `turns` count.
Lanes sin_of_reduced(Lanes r, Lanes turns) {
  const Lanes square = r * r;
  const Lanes sin_tail =
      polynomial(square, for_type(r, polynomials::kSinFloat, polynomials::kSinDouble));
  const Lanes sin = mul_add(r * square, sin_tail, r);
  const Lanes cos_tail =
      polynomial(square, for_type(r, polynomials::kCosFloat, polynomials::kCosDouble));
  const Lanes cos = mul_add(square, cos_tail, 1);

  const int top_bit = r.sign_position();
  const Lanes is_odd_quadrant = (turns << top_bit) < 0;
  const Lanes lower_half_sign = (turns << (top_bit - 1)).as_floats().sign_bit();
  return sin.unless(is_odd_quadrant, cos).flip_sign(lower_half_sign);
}

// The sine of x, or with one extra turn its cosine.
Lanes sine(Lanes x, int extra_turns, Features features) {
  const Lanes angle = x.abs();
  const auto signed_like_x = [&](Lanes y) {
    return extra_turns == 0 ? y.flip_sign(x.sign_bit()) : y;
  };
  const Rounded turns = round_product(angle, 2 / std::numbers::pi, extra_turns);
  const Lanes usual =
      sin_of_reduced(subtract_quarter_turns(angle, turns.value, features), turns.low_bits);
  return unless_rare(signed_like_x(usual), angle > kLargestInlineAngle, [&] {
    if (features.has_libm) return call_libm(extra_turns == 0 ? "sin" : "cos", {x});
    const auto [rest, quadrant] = reduce_large_angle(angle.to_double());
    const Lanes exact = sin_of_reduced(rest, quadrant + extra_turns);
    return signed_like_x(x.is_double() ? exact : exact.to_float());
  });
}

// For floats with x >= 0. It works in double, since exp multiplies the error of y * log(x) by up
// to 104. That also makes the result exact whenever it can be.
Lanes unsigned_float_pow(Lanes x, Lanes y) {
  const LogTerms terms = split_bits(normalized_bits(x));
  const Lanes log = log_of_terms({.exponent = with_log_limits(terms.exponent, x).to_double(),
                                  .fraction = terms.fraction.to_double()},
                                 polynomials::kLogForPow);
  const Lanes product = (log * y.to_double()).at_least(-kFloatExpLimit).at_most(kFloatExpLimit);
  const Rounded n = round_product(product, log2e, product.exponent_bias());
  const Lanes unscaled = polynomial(mul_add(n.value, -ln2, product), polynomials::kExpForPow);
  return (unscaled * power_of_two(n.low_bits, product)).to_float();
}

// A number with more bits than a double has: high + low.
struct Extended {
  Lanes high;
  Lanes low;
};

// For |large| >= |small|, or large = 0.
Extended exact_sum(Lanes large, Lanes small) {
  const Lanes sum = large + small;
  return {.high = sum, .low = (large - sum) + small};
}

Extended exact_product(Lanes a, Lanes b, Features features) {
  const Lanes product = a * b;
  if (features.has_fma) return {.high = product, .low = mul_add(a, b, -product)};
  // Halves of 26 bits have exact products.
  const auto halves = [](Lanes x) {
    const Lanes high = ((x.bits() + 0x1p26) & -0x1p27).as_floats();
    return Extended{.high = high, .low = x - high};
  };
  const Extended left = halves(a);
  const Extended right = halves(b);
  const Lanes rest = left.high * right.high - product + left.high * right.low;
  return {.high = product, .low = rest + left.low * right.high + left.low * right.low};
}

Extended multiply(const Extended& a, Lanes b, Features features) {
  const Extended product = exact_product(a.high, b, features);
  return {.high = product.high, .low = mul_add(a.low, b, product.low)};
}

// To 64 bits, for a positive double. With s = f / (2 + f), log(1 + f) = 2s + s^3 (2/3 + s^2
// P(s^2)), in which only P is small enough for plain doubles.
Extended extended_log(Lanes x, Features features) {
  const auto [exponent, f] = split_bits(normalized_bits(x));
  const Lanes s = f / (f + 2);
  const Extended square = exact_product(s, s, features);
  const Lanes z = square.high;
  const Extended cube = multiply(square, s, features);
  const auto [two_thirds, more_thirds] = polynomials::kTwoThirds;
  const Extended factor =
      exact_sum(x.like(two_thirds), z * polynomial(z, polynomials::kLogForDoublePow));
  const Extended tail = multiply(cube, factor.high, features);
  const Lanes tail_low = mul_add(cube.high, factor.low + more_thirds, tail.low);

  // What the division left over moves the logarithm by that much / (1 + s).
  const Extended taken = exact_product(s, f, features);
  const Lanes left_over = mul_add(s, -2, f) - taken.high - taken.low;
  const Lanes slope = (x.like(1) - s) * mul_add(z, z + 1, 1);

  const auto [ln2_high, ln2_low] = polynomials::kLn2Double;
  const Extended leading = exact_sum(exponent * ln2_high, s + s);
  const Extended sum = exact_sum(leading.high, tail.high);
  const Lanes small = mul_add(left_over, slope, mul_add(exponent, ln2_low, leading.low));
  return {.high = sum.high, .low = sum.low + (tail_low + small)};
}

// For doubles with x >= 0. Only the last sum rounds by much, so a result that can be exact is.
Lanes unsigned_double_pow(Lanes x, Lanes y, Features features) {
  const Extended log = extended_log(x, features);
  const Extended product = multiply({with_log_limits(log.high, x), log.low}, y, features);
  const Lanes clamped = product.high.at_least(-kDoubleExpLimit).at_most(kDoubleExpLimit);
  const Lanes low = product.low.unless(~clamped.equals(product.high), 0);

  const Rounded n = round_product(clamped, log2e, 2 * x.exponent_bias());
  const auto [ln2_high, ln2_low] = polynomials::kLn2Double;
  const Extended r =
      exact_sum(mul_add(n.value, -ln2_high, clamped), mul_add(n.value, -ln2_low, low));
  const Extended leading = exact_sum(x.like(1), r.high);
  const Lanes rest = mul_add(r.high * r.high, polynomial(r.high, polynomials::kExpm1Double),
                             mul_add(r.low, leading.high, leading.low));
  return scale_widely(leading.high + rest, n);
}

// pow(x, y), from pow(|x|, y).
Lanes with_pow_cases(Lanes magnitude, Lanes x, Lanes y) {
  const Lanes power = y.abs();
  // From here every number is an integer, and from twice as far an even one.
  const double whole = std::ldexp(1, y.mantissa_bits());
  const Lanes shift = y.like(0).unless(power < whole, whole);
  const Lanes shifted = power + shift;
  const Lanes is_integer = (shifted - shift).equals(power);
  const Lanes odd_sign =
      (shifted.bits() << y.sign_position()).unless(~(is_integer & (power < 2 * whole)), 0);

  const Lanes is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & is_integer);
  const Lanes is_complex = (x < 0) & (x > -kInfinity) & ~is_integer;
  return magnitude.unless(is_one, 1).flip_sign(x.bits() & odd_sign).unless(is_complex, kNan);
}

}  // namespace

llvm::Value* emit_exp(llvm::IRBuilder<>& builder, Features features, llvm::Value* x) {
  const Lanes input(builder, x);
  const double limit = input.is_double() ? kDoubleExpLimit : kFloatExpLimit;
  const Lanes clamped = input.at_least(-limit).at_most(limit);
  const Rounded n = round_product(clamped, log2e, 2 * input.exponent_bias());
  const Lanes unscaled =
      polynomial(subtract_ln2(clamped, n.value),
                 for_type(input, polynomials::kExpFloat, polynomials::kExpDouble));
  const auto* type = llvm::cast<llvm::FixedVectorType>(x->getType());
  const bool is_register = !input.is_double() && type->getNumElements() == features.lanes;
  return (features.has_scalef && is_register ? scale_at_once : scale_widely)(unscaled, n).value();
}

llvm::Value* emit_expm1(llvm::IRBuilder<>& builder, Features /*features*/, llvm::Value* x) {
  const Lanes input(builder, x);
  const Lanes clamped = input.at_least(-40).at_most(input.is_double() ? 710 : 89);
  // Half the result is computed, since 2^n overflows a little before the result does.
  const Rounded n = round_product(clamped, log2e, input.exponent_bias() - 1);
  const Lanes half_scale = power_of_two(n.low_bits, input);
  const Lanes excess = expm1_near_zero(subtract_ln2(clamped, n.value));
  const Lanes half = mul_add(half_scale, excess, half_scale - 0.5);
  // Halving would round a denormal, and the sum would lose the sign of zero.
  return (half + half).unless(input.abs() < 0x1p-60, input).value();
}

llvm::Value* emit_log(llvm::IRBuilder<>& builder, Features /*features*/, llvm::Value* x) {
  const Lanes input(builder, x);
  return with_log_limits(log_of_bits(normalized_bits(input)), input).value();
}

llvm::Value* emit_log1p(llvm::IRBuilder<>& builder, Features /*features*/, llvm::Value* x) {
  const Lanes input(builder, x);
  const Lanes sum = input + 1;
  const Lanes rounded_away = input - (sum - 1);
  const Lanes finite = log_of_bits(sum.bits()) + rounded_away / sum;
  return with_log_limits(finite, sum).unless(input.equals(0), input).value();
}

llvm::Value* emit_tanh(llvm::IRBuilder<>& builder, Features /*features*/, llvm::Value* x) {
  const Lanes input(builder, x);
  const Lanes magnitude = input.abs().at_most(20);  // from here the result rounds to 1
  const auto [scale, excess] = rough_exp_factors(magnitude + magnitude);
  const Lanes expm1 = mul_add(scale, excess, scale - 1);
  return (expm1 / (expm1 + 2)).flip_sign(input.sign_bit()).value();
}

// erf(x) = 1 - exp(x * P(x)) for x >= 0. One polynomial serves the whole range, because its error
// counts for less and less as the result nears 1.
llvm::Value* emit_erf(llvm::IRBuilder<>& builder, Features /*features*/, llvm::Value* x) {
  const Lanes input(builder, x);
  const Lanes magnitude = input.abs().at_most(input.is_double() ? 6 : 4);  // the end of the fit
  const Lanes slope =
      polynomial(magnitude, for_type(input, polynomials::kErfFloat, polynomials::kErfDouble));
  const auto [scale, excess] = rough_exp_factors(magnitude * slope);
  return mul_add(-scale, excess, input.like(1) - scale).flip_sign(input.sign_bit()).value();
}

// The tail beyond |x| is 2^(|x| P(|x|) - 1). Unlike erf it is not small near 0, which saves steps.
llvm::Value* emit_normal_cdf(llvm::IRBuilder<>& builder, Features features, llvm::Value* x) {
  const Lanes input(builder, x);
  if (input.is_double()) {
    const Lanes erf(builder,
                    emit_erf(builder, features, (input * (std::numbers::sqrt2 / 2)).value()));
    return mul_add(erf, 0.5, 0.5).value();
  }
  const Lanes magnitude = input.abs();
  const Lanes slope = polynomial(magnitude, polynomials::kNormalTailFloat);
  const Rounded n = round_product(magnitude, slope, input.exponent_bias() - 1);
  const Lanes unscaled = polynomial(mul_add(magnitude, slope, -n.value), polynomials::kExp2Float);
  const Lanes tail =
      (unscaled * power_of_two(n.low_bits, input)).unless(magnitude > 6, 0);  // the end of the fit
  return tail.unless(input.bits() >= 0, input.like(1) - tail).value();
}

llvm::Value* emit_sin(llvm::IRBuilder<>& builder, Features features, llvm::Value* x) {
  return sine({builder, x}, 0, features).value();
}

llvm::Value* emit_cos(llvm::IRBuilder<>& builder, Features features, llvm::Value* x) {
  return sine({builder, x}, 1, features).value();
}

llvm::Value* emit_pow(llvm::IRBuilder<>& builder, Features features, llvm::Value* x,
                      llvm::Value* y) {
  const Lanes base(builder, x);
  const Lanes power(builder, y);
  const Lanes magnitude = base.is_double() ? unsigned_double_pow(base.abs(), power, features)
                                           : unsigned_float_pow(base.abs(), power);
  return with_pow_cases(magnitude, base, power).value();
}

// A rounded quotient that is small enough to have a fraction truncates to the true one, or to one
// more. Either leaves a remainder that an FMA gives exactly.
llvm::Value* emit_fmod(llvm::IRBuilder<>& builder, Features features, llvm::Value* x,
                       llvm::Value* y) {
  const Lanes dividend(builder, x);
  const Lanes divisor(builder, y);
  const auto slow = [&] {
    return features.has_libm ? call_libm("fmod", {dividend, divisor})
                             : remainder_by_subtraction(dividend, divisor);
  };
  if (!features.has_fma) return slow().value();
  const Lanes whole = dividend.abs();
  const Lanes part = divisor.abs();
  const Lanes quotient = (whole / part).trunc();
  const Lanes rest = mul_add(-quotient, part, whole);
  const Lanes usual = rest.unless(rest < 0, rest + part)
                          .unless(whole < part, whole)  // the divisor may be infinite
                          .flip_sign(dividend.sign_bit());
  return unless_rare(usual, quotient > std::ldexp(1, whole.mantissa_bits()), slow).value();
}

}  // namespace kiln::codegen
