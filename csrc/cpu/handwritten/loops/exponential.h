// Exponentials, and the activations that are made of them.
#pragma once

#include <numbers>

#include "codegen/polynomials.h"
#include "cpu/handwritten/loops/vector.h"

// NOLINTBEGIN(misc-anonymous-namespace-in-header): see table.h
namespace kiln::cpu {
namespace {

template <const auto& kCoefficients, size_t kPower = 0>
inline Vec polynomial(Vec x) {
  constexpr auto kCoefficient = static_cast<float>(kCoefficients[kPower]);
  constexpr bool kIsLast = kPower + 1 == kCoefficients.size();
  if constexpr (kIsLast)
    return splat(kCoefficient);
  else
    return polynomial<kCoefficients, kPower + 1>(x) * x + kCoefficient;
}

// exp(x) = power * exp(rest), where |rest| <= ln(2) / 2.
struct ReducedExp {
  Vec power;
  Vec rest;

  Vec expm1_of_rest() const {
    return rest * rest * polynomial<codegen::polynomials::kExpm1Float>(rest) + rest;
  }
};

// For x from -87 to 89. At the top, the power is infinite.
inline ReducedExp reduce_exp(Vec x) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  // NOLINTNEXTLINE(modernize-use-std-numbers): cut short, so that its products are exact
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kShift = 0x1.8p23F + 127;
  const Vec shifted = x * kLog2E + kShift;
  const Vec whole = shifted - kShift;
  return {from_bits(bits_of(shifted) << 23), x - whole * kLn2High - whole * kLn2Low};
}

// Both keep a NaN.
inline Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }
inline Vec at_least(Vec x, float limit) { return x < limit ? splat(limit) : x; }

inline Vec sigmoid(Vec x) {
  const ReducedExp reduced = reduce_exp(at_most(at_least(-x, -30), 89));
  return 1 / (reduced.power * (1 + reduced.expm1_of_rest()) + 1);
}

inline Vec tanh(Vec x) {
  const ReducedExp reduced = reduce_exp(2 * at_most(absolute(x), 20));
  const Vec expm1 = reduced.power * reduced.expm1_of_rest() + (reduced.power - 1);
  return from_bits(bits_of(expm1 / (expm1 + 2)) | (bits_of(x) & 0x8000'0000U));
}

}  // namespace
}  // namespace kiln::cpu
// NOLINTEND(misc-anonymous-namespace-in-header)
