// Softmax and its gradient, on rows of attention's scores.
#pragma once

#include <numbers>

#include "compiler/philox.h"
#include "cpu/polynomials.h"
#include "cpu/routines/loops/elements.h"

namespace kiln::cpu {

constexpr float kInfinity = __builtin_inff();

template <size_t kPower = 0>
static inline Vec exp_near_zero(Vec x) {
  constexpr auto kCoefficient = static_cast<float>(polynomials::kExpFloat[kPower]);
  constexpr bool kIsLast = kPower + 1 == polynomials::kExpFloat.size();
  if constexpr (kIsLast)
    return splat(kCoefficient);
  else
    return exp_near_zero<kPower + 1>(x) * x + kCoefficient;
}

// Only rounding can make x positive. It gives zero for weights so small that their products would
// be denormal, which are slow on many CPUs and far below the rounding of their row's sum.
static inline Vec exp_of_score(Vec x) {
  constexpr float kLeast = -70;
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  // NOLINTNEXTLINE(modernize-use-std-numbers): cut short, so that its products are exact
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kShift = 0x1.8p23F + 127;
  x = x > 0 ? Vec{} : x;
  const Vec shifted = x * kLog2E + kShift;
  const Vec whole = shifted - kShift;
  const Vec power = __builtin_bit_cast(Vec, __builtin_bit_cast(Ints, shifted) << 23);
  const Vec result = exp_near_zero(x - whole * kLn2High - whole * kLn2Low) * power;
  return x < kLeast ? Vec{} : result;
}

static int64_t unmasked_length(const TypedMatrix& row, int64_t count) {
  with_element(row.element, [&]<Element kElement>() {
    const auto at = [&](int64_t index) { return row.data + index * bytes_of(kElement); };
    while (count >= kLanes && !any_lane(read<kElement>(at(count - kLanes)) != -kInfinity))
      count -= kLanes;
    while (count > 0 && read<kElement>(at(count - 1), 1)[0] == -kInfinity) --count;
  });
  return count;
}

static float adjust(float* scores, int64_t count, float scale, const float* bias) {
  Vec largest = splat(-kInfinity);
  for (int64_t at = 0; at < count; at += kLanes) {
    const int64_t lanes = lesser(kLanes, count - at);
    Vec score = load(scores + at) * scale;
    if (bias != nullptr) score += load(bias + at, lanes);
    if (lanes < kLanes) score = lanes_below(lanes) != 0 ? score : splat(-kInfinity);
    store(scores + at, score);
    largest = greater(largest, score);
  }
  return greatest_of(largest);
}

static float exponentiate(float* scores, int64_t count, float shift, const float* factors) {
  Vec sum{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec weight = exp_of_score(load(scores + at) - shift);
    sum += weight;
    store(scores + at, factors == nullptr ? weight : weight * load(factors + at));
  }
  return sum_of(sum);
}

[[gnu::flatten]] static void draw(float* factors, int64_t count, uint64_t index, uint64_t stream,
                                  float kept) {
  const float factor = 1 / kept;
  for (int64_t at = 0; at < count; at += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      factors[at + lane] = philox::uniform<float>(index + at + lane, stream, 0) < kept ? factor : 0;
    }
  }
}

static void differentiate(float* weights, float* grads, int64_t count, float mean_grad, float scale,
                          const float* factors) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec weight = load(weights + at);
    Vec grad = load(grads + at);
    if (factors != nullptr) {
      grad *= load(factors + at);
      store(weights + at, weight * load(factors + at));
    }
    store(grads + at, (grad - mean_grad) * weight * scale);
  }
}

static void scale(float* values, int64_t count, float factor) {
  for (int64_t at = 0; at < count; at += kLanes) store(values + at, load(values + at) * factor);
}

}  // namespace kiln::cpu
