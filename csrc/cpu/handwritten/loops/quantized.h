// int8 and int4 weights, with a scale for each group along K.
#pragma once

#include "cpu/handwritten/loops/encoding.h"
#include "cpu/handwritten/loops/few_rows.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

// For scales, which are few.
[[gnu::always_inline]] static inline Vec read_row(const TypedMatrix& from, int64_t row,
                                                  int64_t column, int64_t count) {
  Vec value{};
  with_element(from.element, [&]<Element kElement>() __attribute__((always_inline)) {
    value = read_columns<kElement>(from.data + row * from.row_stride * bytes_of(kElement),
                                   from.column_stride, column, count);
  });
  return value;
}

static void scale_bytes(const ScaledBytes& from, int64_t first, const Block& block) {
  const auto [values, scales, zeros, length] = from;
  const Block to = block;
  const int64_t end = first + to.columns;
  const int64_t first_group = first / length;
  const int64_t end_group = (end + length - 1) / length;
  for (int64_t row = 0; row < to.rows; ++row) {
    const std::byte* line = values.data + row * values.row_stride;
    float* out = to.data + row * to.row_stride - first;
    int64_t at = first;
    for (int64_t group = first_group; group < end_group; group += kLanes) {
      const int64_t count = lesser(kLanes, end_group - group);
      const Vec scale = read_row(scales, row, group, count);
      const Vec zero = read_row(zeros, row, group, count);
      for (int64_t lane = 0; lane < count; ++lane) {
        const int64_t stop = lesser(end, (group + lane + 1) * length);
        const auto scaled = [&](Vec weights) { return (weights - zero[lane]) * scale[lane]; };
#pragma GCC unroll 1
        for (; at + kLanes <= stop; at += kLanes) {
          __builtin_prefetch(line + to.rows * values.row_stride + at);
          store(out + at, scaled(read<Element::Int8>(line + at)));
        }
        if (at < stop)
          store(out + at, scaled(read<Element::Int8>(line + at, stop - at)), stop - at);
        at = stop;
      }
    }
  }
}

struct Scaling {
  Vec scale;
  Vec zero;
};

template <int32_t... kLane>
[[gnu::always_inline]] static inline Scaling scaling_of(
    const ScaledNibbles& from, int64_t group, int64_t column,
    std::integer_sequence<int32_t, kLane...> /*all*/) {
  const Vec low = read_row(from.scales, group, 2 * column, kLanes);
  const Vec high = read_row(from.scales, group, 2 * column + kLanes, kLanes);
  return {__builtin_shufflevector(low, high, (2 * kLane)...),
          __builtin_shufflevector(low, high, (2 * kLane + 1)...)};
}

// The low four bits of each lane, less 8.
static inline Vec nibbles_of(Ints bytes) {
#ifdef __AVX512F__
  constexpr Vec kValues{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  return _mm512_maskz_permutexvar_ps(-1, __m512i(bytes), kValues);
#else
  return __builtin_convertvector((bytes & 15) - 8, Vec);
#endif
}

// The bytes with the low or high nibbles of a vector of columns moved to the bottom.
template <int32_t... kLane>
static inline Ints bytes_of_columns(const ScaledNibbles& from, const std::byte* line,
                                    int64_t column,
                                    std::integer_sequence<int32_t, kLane...> /*all*/) {
  if (!from.has_halves) {
    const Ints bytes = widen(load_first<Bytes>(line + column / 2, kLanes / 2));
    return __builtin_shufflevector(bytes, bytes, (kLane / 2)...) >> Ints{(kLane % 2 * 4)...};
  }
  const int64_t half = from.columns / 2;
  return column < half ? widen(simd::load<Bytes>(line + column))
                       : widen(simd::load<Bytes>(line + column - half)) >> 4;
}

static void scale_nibbles(const ScaledNibbles& block, int64_t first, int64_t skipped,
                          const Block& out) {
  const ScaledNibbles from = block;
  const Block to = out;
  const int64_t row_bytes = from.columns / 2;
  const int64_t end = first + to.rows;
  for (int64_t step = first, group = first / from.group; step < end; ++group) {
    const int64_t stop = lesser(end, (group + 1) * from.group);
    for (int64_t column = skipped; column < skipped + to.columns; column += kLanes) {
      const auto [scale, zero] = scaling_of(from, group, column, AllLanes());
      for (int64_t at = step; at < stop; ++at) {
        const Ints bytes = bytes_of_columns(from, from.values + at * row_bytes, column, AllLanes());
        store(to.data + (at - first) * to.row_stride + column - skipped,
              nibbles_of(bytes) * scale + zero);
      }
    }
    step = stop;
  }
}

// The groups' scales are far apart, so they are prefetched. The next block's follow this block's
// last.
[[gnu::always_inline]] static inline void fetch_scales(const ScaledNibbles& block, int64_t group,
                                                       int64_t groups) {
  const int64_t bytes = 2 * bytes_of(block.scales.element);
  const int64_t next = block.scales.row_stride / 2;
  const int64_t first = group < groups ? group * next : (group - groups) * next + block.columns;
  for (int64_t at = 0; at < block.columns * bytes; at += kLineBytes)
    __builtin_prefetch(block.scales.data + first * bytes + at);
}

// Two steps of K. With one row, the second step has its own accumulators, to shorten the dependency
// chain.
template <int kRows>
[[gnu::always_inline]] static inline void add_nibbles(Vec (&sums)[2][4], const float* left,
                                                      int64_t row_stride, const std::byte* line,
                                                      int64_t half) {
  __builtin_prefetch(line + 2 * kBytesAhead);
#pragma GCC unroll 2
  for (int odd = 0; odd < 2; ++odd, line += half) {
    const Ints bytes[2]{widen(simd::load<Bytes>(line)), widen(simd::load<Bytes>(line + kLanes))};
#pragma GCC unroll 4
    for (int vector = 0; vector < 4; ++vector) {
      const Vec factor = nibbles_of(bytes[vector / 2] >> (vector % 2 * 4));
#pragma GCC unroll 2
      for (int row = 0; row < kRows; ++row)
        sums[kRows == 1 ? odd : row][vector] += left[row * row_stride + odd] * factor;
    }
  }
}

static inline float total_of(const float* values, int64_t count) {
  Vec total{};
  for (int64_t at = 0; at < count; at += kLanes) total += load(values + at);
  return sum_of(total);
}

// Two vectors of each half, from `column` on. A group is summed first and scaled after.
template <int kRows>
[[gnu::noinline]] static void weigh_nibble_tile(const Matrix left, const ScaledNibbles right,
                                                int64_t k, int64_t column, float* out,
                                                int64_t out_stride) {
  const int64_t half = right.columns / 2;
  const std::byte* line = right.values + column;
  const int64_t groups = k / right.group;
  const int64_t groups_ahead = lesser(groups, 4);
  for (int64_t group = 0; group < groups_ahead; ++group) fetch_scales(right, group, groups);
  for (int64_t at = 0; at < 2 * kBytesAhead; at += kLineBytes) __builtin_prefetch(line + at);

  for (int64_t group = 0, first = 0; first < k; ++group, first += right.group) {
    fetch_scales(right, group + groups_ahead, groups);
    Vec sums[2][4] = {};
#pragma GCC unroll 1
    for (int64_t step = first; step < first + right.group; step += 2, line += 2 * half)
      add_nibbles<kRows>(sums, left.data + step, left.row_stride, line, half);

    float totals[kRows];
    for (int row = 0; row < kRows; ++row)
      totals[row] = total_of(left.data + row * left.row_stride + first, right.group);
#pragma GCC unroll 4
    for (int vector = 0; vector < 4; ++vector) {
      const int64_t at = column + vector % 2 * half + vector / 2 * kLanes;
      const auto [scale, zero] = scaling_of(right, group, at, AllLanes());
      if constexpr (kRows == 1) sums[0][vector] += sums[1][vector];
#pragma GCC unroll 2
      for (int row = 0; row < kRows; ++row) {
        float* to = out + row * out_stride + at;
        store(to, (group == 0 ? Vec{} : load(to)) + sums[row][vector] * scale + totals[row] * zero);
      }
    }
  }
}

static void weigh_nibbles(const Matrix& left, const ScaledNibbles& right, int64_t k,
                          const Block& out) {
  for (int64_t column = 0; column < right.columns / 2; column += 2 * kLanes) {
    for (int64_t row = 0; row < out.rows; row += 2) {
      (row + 1 < out.rows
           ? weigh_nibble_tile<2>
           : weigh_nibble_tile<1>)({left.data + row * left.row_stride, left.row_stride, 1}, right,
                                   k, column, out.data + row * out.row_stride, out.row_stride);
    }
  }
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
