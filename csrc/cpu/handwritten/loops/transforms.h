// Winograd's transforms for a 3x3 filter and 2x2 results. Each is given for one line of a tile, and
// applied down the columns and then along the rows.
#pragma once

#include "cpu/handwritten/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

static inline void spread_pixels(const Vec (&in)[4], Vec (&out)[4]) {
  out[0] = in[0] - in[2];
  out[1] = in[1] + in[2];
  out[2] = in[2] - in[1];
  out[3] = in[3] - in[1];
}

static inline void spread_taps(const Vec (&in)[3], Vec (&out)[4]) {
  out[0] = in[0];
  out[1] = (in[0] + in[2] + in[1]) * 0.5F;
  out[2] = (in[0] + in[2] - in[1]) * 0.5F;
  out[3] = in[2];
}

// The transform has kSign = -1. With +1 it sums magnitudes.
template <int kSign>
static inline void collect_results(const Vec (&in)[4], Vec (&out)[2]) {
  out[0] = in[1] + in[2] + in[0];
  out[1] = (kSign < 0 ? in[1] - in[2] : in[1] + in[2]) + in[3];
}

// The transpose of collect_results.
static inline void spread_grads(const Vec (&in)[2], Vec (&out)[4]) {
  out[0] = in[0];
  out[1] = in[0] + in[1];
  out[2] = in[0] - in[1];
  out[3] = in[1];
}

// The transpose of spread_taps.
template <int kSign>
static inline void collect_taps(const Vec (&in)[4], Vec (&out)[3]) {
  out[0] = (in[1] + in[2]) * 0.5F + in[0];
  out[1] = (kSign < 0 ? in[1] - in[2] : in[1] + in[2]) * 0.5F;
  out[2] = (in[1] + in[2]) * 0.5F + in[3];
}

// Takes in(row, column) for each element, and calls out(row, column, value) for each result.
template <auto kLine, int kIn, int kOut>
[[gnu::always_inline]] static inline void transform_square(const auto& in, const auto& out) {
  Vec columns[kIn][kOut];
  Vec line[kIn];
#pragma GCC unroll 4
  for (int column = 0; column < kIn; ++column) {
#pragma GCC unroll 4
    for (int row = 0; row < kIn; ++row) line[row] = in(row, column);
    kLine(line, columns[column]);
  }
#pragma GCC unroll 4
  for (int row = 0; row < kOut; ++row) {
    Vec results[kOut];
#pragma GCC unroll 4
    for (int column = 0; column < kIn; ++column) line[column] = columns[column][row];
    kLine(line, results);
#pragma GCC unroll 4
    for (int column = 0; column < kOut; ++column) out(row, column, results[column]);
  }
}

// One vector of channels in each element of one tile.
template <typename Float>
static inline auto elements_of(const Squares<Float>& squares, int64_t square, int64_t channel) {
  return [first = squares.data + square * squares.next + channel, down = squares.down,
          across = squares.across](int row, int column) {
    return first + row * down + column * across;
  };
}

template <auto kLine, int kIn>
[[gnu::flatten]] static void spread(const Squares<const float>& from, const Squares<float>& to,
                                    int64_t count, int64_t channels) {
  for (int64_t square = 0; square < count; ++square) {
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const auto in = elements_of(from, square, channel);
      const auto out = elements_of(to, square, channel);
      transform_square<kLine, kIn, 4>(
          [&](int row, int column) { return load(in(row, column)); },
          [&](int row, int column, Vec value) { store(out(row, column), value); });
    }
  }
}

// A result is trusted if its sum cancelled at most this many bits. Of random results, about one in
// 600 is not. The test fails for NaN, and for an infinity, whose magnitude is infinite too.
constexpr float kLeastTrusted = 0x1p-11F;

static inline Ints is_doubtful(Vec result, Vec magnitude) {
  return ~(absolute(result) - magnitude * kLeastTrusted >= 0);
}

// Appends a Doubt for each doubtful lane. `first` describes lane 0. Returns false if collect() has
// to give up.
static inline bool list_doubts(Doubt first, Vec magnitudes, Doubt*& next, const Doubt* end) {
  const Ints doubts = is_doubtful(load(first.result), magnitudes);
  if (!any_lane(doubts)) return true;
  for (int lane = 0; lane < kLanes; ++lane, ++first.result, ++first.channel) {
    if (doubts[lane] == 0) continue;
    first.magnitude = magnitudes[lane];
    if (next == end || __builtin_isfinite(first.magnitude) == 0) return false;
    *next++ = first;
  }
  return true;
}

template <auto kLine, auto kMagnitudes, int kOut>
[[gnu::flatten]] static int64_t collect(const Squares<const float>& from, const Squares<float>& to,
                                        int64_t count, int64_t channels, Doubt* doubts,
                                        int64_t capacity) {
  Doubt* next = doubts;
  for (int32_t square = 0; square < count; ++square) {
    for (int32_t channel = 0; channel < channels; channel += kLanes) {
      const auto in = elements_of(from, square, channel);
      const auto out = elements_of(to, square, channel);
      Vec magnitudes[kOut][kOut];
      transform_square<kMagnitudes, 4, kOut>(
          [&](int row, int column) { return absolute(load(in(row, column))); },
          [&](int row, int column, Vec value) { magnitudes[row][column] = value; });
      Ints has_doubt{};
      transform_square<kLine, 4, kOut>([&](int row, int column) { return load(in(row, column)); },
                                       [&](int row, int column, Vec value) {
                                         store(out(row, column), value);
                                         has_doubt |= is_doubtful(value, magnitudes[row][column]);
                                       });
      if (!any_lane(has_doubt)) continue;
      for (int at = 0; at < kOut * kOut; ++at) {
        const auto row = static_cast<int16_t>(at / kOut);
        const auto column = static_cast<int16_t>(at % kOut);
        if (!list_doubts({out(row, column), 0, square, channel, row, column},
                         magnitudes[row][column], next, doubts + capacity))
          return -1;
      }
    }
  }
  return next - doubts;
}

static bool has_zero(const float* values, int64_t count) {
  Ints found{};
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) found |= load(values + at) == 0;
  return any_lane(found | ((load(values + at, count - at) == 0) & lanes_below(count - at)));
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
