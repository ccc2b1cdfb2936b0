// A vector of floats, as wide as the unit's instruction set allows.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/handwritten/vector_loops.h"
#include "cpu/simd.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are inline functions of other units
// too
namespace kiln::cpu {

#ifdef __AVX512F__
constexpr int64_t kLanes = 16;
constexpr int64_t kRegisters = 32;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
constexpr int64_t kRegisters = 16;
#else  // SSE2 or NEON
constexpr int64_t kLanes = 4;
constexpr int64_t kRegisters = 16;
#endif

// Three quarters of the registers hold a strip of a panel's sums.
constexpr int64_t kPanelVectors = kRegisters * 3 / 4 / kStripRows;
constexpr int64_t kPanel = kPanelVectors * kLanes;
constexpr int64_t kLineFloats = 16;

using Vec = simd::Floats<kLanes>;
using Ints = simd::Ints<kLanes>;
using Bits = simd::Bits<kLanes>;
using Doubles = simd::Vector<double, kLanes / 2>;
using AllLanes = std::make_integer_sequence<int32_t, kLanes>;

static inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
static inline Vec splat(float value) { return value - Vec{}; }
static inline Bits bits_of(Vec value) { return __builtin_bit_cast(Bits, value); }
static inline Vec from_bits(Bits bits) { return __builtin_bit_cast(Vec, bits); }
static inline Vec load(const float* from) { return simd::load<Vec>(from); }
static inline void store(float* to, Vec value) { simd::store(to, value); }

template <int32_t... kLane>
static inline Ints lanes_below(int64_t count, std::integer_sequence<int32_t, kLane...> /*all*/) {
  return Ints{kLane...} < static_cast<int32_t>(count);
}
static inline Ints lanes_below(int64_t count) { return lanes_below(count, AllLanes()); }

// The first `count` lanes, of at most kLanes. The others are loaded as zeros.
static inline Vec load(const float* from, int64_t count) {
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#elif defined(__AVX2__)
  return count == kLanes
             ? load(from)
             : _mm256_maskload_ps(from, __builtin_bit_cast(__m256i, lanes_below(count)));
#else
  if (count == kLanes) return load(from);
  Vec value{};
  for (int64_t lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
}

static inline void store(float* to, Vec value, int64_t count) {
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), value);
#else
  if (count == kLanes) {
    store(to, value);
    return;
  }
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = value[lane];
#endif
}

// Keeps the compiler from loading a value again for each use.
static inline Vec held(Vec value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

// Each lane's partner in a butterfly of this distance.
template <int32_t kDistance, int32_t... kLane>
static inline Vec partners(Vec value, std::integer_sequence<int32_t, kLane...> /*all*/) {
  return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
}

template <int32_t kDistance = kLanes / 2>
static inline float sum_of(Vec value) {
  value += partners<kDistance>(value, AllLanes());
  if constexpr (kDistance == 1)
    return value[0];
  else
    return sum_of<kDistance / 2>(value);
}

static inline Vec absolute(Vec value) {
  return __builtin_bit_cast(Vec, __builtin_bit_cast(Ints, value) & INT32_MAX);
}

// Whether a comparison holds in any lane.
static inline bool any_lane(Ints holds) {
#ifdef __AVX512F__
  const auto bits = __builtin_bit_cast(__m512i, holds);
  return _mm512_test_epi32_mask(bits, bits) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__builtin_bit_cast(__m256, holds)) != 0;
#else
  return (holds[0] | holds[1] | holds[2] | holds[3]) != 0;
#endif
}

// A NaN in `b` is ignored.
static inline Vec greater(Vec a, Vec b) { return b > a ? b : a; }

template <int32_t kDistance = kLanes / 2>
static inline float greatest_of(Vec value) {
  value = greater(value, partners<kDistance>(value, AllLanes()));
  if constexpr (kDistance == 1)
    return value[0];
  else
    return greatest_of<kDistance / 2>(value);
}

// Exchanges the upper runs of `low` with the lower runs of `high`.
template <int32_t kRun, int32_t... kLane>
static inline void exchange(Vec& low, Vec& high, std::integer_sequence<int32_t, kLane...> /*all*/) {
  const Vec lower =
      __builtin_shufflevector(low, high, ((kLane & kRun) == 0 ? kLane : kLane - kRun + kLanes)...);
  high =
      __builtin_shufflevector(low, high, ((kLane & kRun) == 0 ? kLane + kRun : kLane + kLanes)...);
  low = lower;
}

// With half as many rows as lanes, it moves doubles.
template <int32_t kRun = kLanes / 2, size_t kRows>
[[gnu::always_inline]] static inline void transpose(Vec (&rows)[kRows]) {
  constexpr size_t kApart = kRun * kRows / kLanes;
#pragma GCC unroll 16
  for (size_t row = 0; row < kRows; ++row) {
    if ((row & kApart) == 0) exchange<kRun>(rows[row], rows[row + kApart], AllLanes());
  }
  if constexpr (kApart > 1) transpose<kRun / 2>(rows);
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
