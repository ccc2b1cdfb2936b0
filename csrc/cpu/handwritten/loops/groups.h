// Sums over the taps and channels of one narrow group. Its pixels are read in place, through a
// table of their addresses.
#pragma once

#include "cpu/handwritten/loops/words.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

// The vectors of a row that are summed together, out of those that are left.
static inline int64_t group_vectors(int64_t floats_left) {
  const int64_t vectors = (floats_left + kLanes - 1) / kLanes;
  return vectors == 4 ? 2 : lesser(vectors, 3);
}

// The sum of each two neighbouring lanes, in the lower half.
template <int32_t... kLane>
static inline Vec pair_sums(Vec value, std::integer_sequence<int32_t, kLane...> /*all*/) {
  value += partners<1>(value, AllLanes());
  return __builtin_shufflevector(value, value, (int64_t{2} * kLane % kLanes)...);
}

// Each lane of the lower half, twice.
template <int32_t... kLane>
static inline Vec paired(Vec value, std::integer_sequence<int32_t, kLane...> /*all*/) {
  return __builtin_shufflevector(value, value, (kLane / 2)...);
}

// A filter takes kFloats lanes.
template <int kFloats, int kVectors>
[[gnu::always_inline]] static inline void weigh_group_tile(const GroupPixels& from,
                                                           const Matrix& weights, const Block& out,
                                                           int64_t first) {
  constexpr int kRows = kNarrowRows / kVectors;
  Vec sums[kRows][kVectors] = {};
  const float* line = weights.data;
  const float* const* table = from.pixels + first;
  const int64_t end = from.first_channel + from.channels;
#pragma GCC unroll 1
  for (int64_t tap = 0; tap < from.taps; ++tap, table += from.tap_stride) {
    int64_t channel = from.first_channel;
#pragma GCC unroll 1
    do {  // NOLINT(cppcoreguidelines-avoid-do-while): so that the pixels' addresses are loaded once
      Vec factors[kVectors];
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector)
        factors[vector] = load(line + vector * kLanes);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Vec value = splat_word<kFloats>(table[row] + channel);
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector)
          sums[row][vector] += value * factors[vector];
      }
      line += weights.row_stride;
      channel += kFloats;
    } while (channel < end);
  }
  float* to = out.data + first * out.row_stride;
  const int64_t out_stride = out.row_stride;
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row, to += out_stride) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec sum = sums[row][vector];
      store(to + vector * kLanes / kFloats, kFloats == 1 ? sum : pair_sums(sum, AllLanes()));
    }
  }
}

template <int kFloats, int kVectors>
static void weigh_group_rows(const GroupPixels& from, const Matrix& weights, const Block& out) {
  for (int64_t row = 0; row < out.rows; row += kNarrowRows / kVectors)
    weigh_group_tile<kFloats, kVectors>(from, weights, out, row);
}

static void weigh_group(const GroupPixels& from, const Matrix& weights, const Block& out) {
  static constexpr decltype(&weigh_group) kByVectors[2][3]{
      {weigh_group_rows<1, 1>, weigh_group_rows<1, 2>, weigh_group_rows<1, 3>},
      {weigh_group_rows<2, 1>, weigh_group_rows<2, 2>, weigh_group_rows<2, 3>}};
  const int64_t floats = from.has_pairs ? 2 : 1;
  for (int64_t at = 0; at < out.columns * floats;) {
    const int64_t vectors = group_vectors(out.columns * floats - at);
    kByVectors[floats - 1][vectors - 1](from, {weights.data + at, weights.row_stride, 1},
                                        {out.data + at / floats, out.row_stride, out.rows, 0});
    at += vectors * kLanes;
  }
}

// Neighbouring rows of the sums, which have channels of one tap.
struct GroupRun {
  const float* const* pixels;
  int64_t channel;
  float* sums;  // null if it only fills a tile
};

template <int kFloats, int kVectors, int kRunRows, int kRuns>
[[gnu::always_inline]] static inline void correlate_group_tile(const GroupRun (&runs)[kRuns],
                                                               const float* grads,
                                                               int64_t positions, int64_t stride) {
  Vec totals[kRuns * kRunRows][kVectors] = {};
#pragma GCC unroll 1
  for (int64_t position = 0; position < positions; ++position, grads += stride) {
    Vec factors[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector)
      factors[vector] = load(grads + vector * kLanes);
#pragma GCC unroll 12
    for (int run = 0; run < kRuns; ++run) {
      const float* first = runs[run].pixels[position] + runs[run].channel;
      // Otherwise the compiler keeps an offset for each row on the stack.
      asm("" : "+r"(first));
#pragma GCC unroll 4
      for (int row = 0; row < kRunRows; ++row) {
        const Vec value = splat_word<kFloats>(first + int64_t{row} * kFloats);
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector)
          totals[run * kRunRows + row][vector] += value * factors[vector];
      }
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRuns * kRunRows; ++row) {
    float* const first = runs[row / kRunRows].sums;
    if (first == nullptr) break;
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      float* to = first + row % kRunRows * stride + vector * kLanes;
      store(to, load(to) + totals[row][vector]);
    }
  }
}

// The gradients have rows like the sums'.
template <int kFloats, int kVectors, int kRunRows>
static void correlate_group_rows(const GroupPixels& from, const float* grads, int64_t positions,
                                 const Block& sums) {
  constexpr int kRuns = kVectors * kRunRows == 4 ? 3 : 4;
  const int64_t tap_rows = from.channels / kFloats;
  // Neighbouring taps go together, since they read the same cache lines.
  for (int64_t row = 0, tap = 0; row < tap_rows;) {
    GroupRun runs[kRuns];
#pragma GCC unroll 4
    for (GroupRun& run : runs) {
      run = {from.pixels, from.first_channel, nullptr};
      if (row == tap_rows) continue;
      run = {from.pixels + tap * from.tap_stride, from.first_channel + row * kFloats,
             sums.data + (tap * tap_rows + row) * sums.row_stride};
      if (++tap < from.taps) continue;
      tap = 0;
      row += kRunRows;
    }
    correlate_group_tile<kFloats, kVectors, kRunRows>(runs, grads, positions, sums.row_stride);
  }
}

using CorrelateRows = decltype(&correlate_group_rows<1, 1, 1>);

template <int kFloats>
static inline CorrelateRows group_correlation(int64_t vectors, int64_t tap_rows) {
  if (vectors == 3) return correlate_group_rows<kFloats, 3, 1>;
  if (vectors == 2)
    return tap_rows % 2 == 0 ? correlate_group_rows<kFloats, 2, 2>
                             : correlate_group_rows<kFloats, 2, 1>;
  if (tap_rows % 4 == 0) return correlate_group_rows<kFloats, 1, 4>;
  return tap_rows % 2 == 0 ? correlate_group_rows<kFloats, 1, 2>
                           : correlate_group_rows<kFloats, 1, 1>;
}

static void correlate_group(const GroupPixels& from, const Matrix& grads, int64_t positions,
                            const Block& sums, float* spare) {
  const int64_t floats = from.has_pairs ? 2 : 1;
  const int64_t step = kLanes / floats;
  for (int64_t filter = 0; filter < sums.columns; filter += step) {
    const int64_t lanes = lesser(step, sums.columns - filter);
    for (int64_t position = 0; position < positions; ++position) {
      const Vec grad = load(grads.data + position * grads.row_stride + filter, lanes);
      store(spare + position * sums.row_stride + filter * floats,
            floats == 1 ? grad : paired(grad, AllLanes()));
    }
  }
  for (int64_t at = 0; at < sums.columns * floats;) {
    const int64_t vectors = group_vectors(sums.columns * floats - at);
    const CorrelateRows correlate = from.has_pairs
                                        ? group_correlation<2>(vectors, from.channels / 2)
                                        : group_correlation<1>(vectors, from.channels);
    correlate(from, spare + at, positions, {sums.data + at, sums.row_stride, sums.rows, 0});
    at += vectors * kLanes;
  }
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
