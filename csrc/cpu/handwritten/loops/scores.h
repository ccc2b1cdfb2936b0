// Softmax and its gradient, on rows of attention's scores.
#pragma once

#include "compiler/philox.h"
#include "cpu/handwritten/loops/elements.h"
#include "cpu/handwritten/loops/exponential.h"

namespace kiln::cpu {

constexpr float kInfinity = __builtin_inff();

// Only rounding can make x positive. It gives zero for weights so small that their products would
// be denormal, which are slow on many CPUs and far below the rounding of their row's sum.
static inline Vec exp_of_score(Vec x) {
  constexpr float kLeast = -70;
  const ReducedExp reduced = reduce_exp(at_most(x, 0));
  const Vec result = polynomial<codegen::polynomials::kExpFloat>(reduced.rest) * reduced.power;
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
