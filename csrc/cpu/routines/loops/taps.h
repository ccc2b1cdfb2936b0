// Sums over the taps of a window, in which each channel keeps to itself and has a lane.
#pragma once

#include "cpu/routines/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

constexpr int64_t kFetchedAhead = 16;

template <int kPositions>
static void weigh_positions(const Taps& taps, const Matrix& weights, const Block& out,
                            const Matrix& stored, int64_t first) {
  const int64_t step = taps.position_stride;
  // The window's other rows were read for the line before.
  const float* newest =
      taps.first + first * step + (taps.rows - 1) * (taps.row_stride > 0 ? taps.row_stride : 0);
  for (int64_t channel = 0; channel < out.columns; channel += kLanes) {
    const int64_t lanes = lesser(kLanes, out.columns - channel);
    Vec sums[kPositions] = {};
    for (int64_t row = 0; row < taps.rows; ++row) {
      const float* pixel = taps.first + first * step + row * taps.row_stride + channel;
      const float* weight = weights.data + row * weights.row_stride + channel;
      for (int64_t column = 0; column < taps.columns; ++column) {
        const Vec factor = load(weight, lanes);
#pragma GCC unroll 8
        for (int at = 0; at < kPositions; ++at) sums[at] += factor * load(pixel + at * step, lanes);
        pixel += taps.column_stride;
        weight += weights.column_stride;
      }
    }
#pragma GCC unroll 8
    for (int at = 0; at < kPositions; ++at) {
      store(out.data + (first + at) * out.row_stride + channel, sums[at]);
      __builtin_prefetch(newest + (at + kFetchedAhead) * step + channel);
      if (stored.data != nullptr)
        __builtin_prefetch(stored.data + (first + at) * stored.row_stride + channel, 0, 2);
    }
  }
}

static void weigh_taps(const Taps& taps, const Matrix& weights, const Block& out,
                       const Matrix& stored) {
  int64_t done = 0;
  for (; done + 8 <= out.rows; done += 8) weigh_positions<8>(taps, weights, out, stored, done);
  for (; done + 3 <= out.rows; done += 3) weigh_positions<3>(taps, weights, out, stored, done);
  for (; done < out.rows; ++done) weigh_positions<1>(taps, weights, out, stored, done);
}

// Of kColumns taps side by side, which share each load of a gradient.
template <int kColumns>
static void correlate_columns(const Taps& taps, const float* first, const Matrix& grads,
                              int64_t positions, const Block& sums) {
  for (int64_t channel = 0; channel < sums.columns; channel += kLanes) {
    const int64_t lanes = lesser(kLanes, sums.columns - channel);
    Vec totals[kColumns] = {};
    for (int64_t position = 0; position < positions; ++position) {
      const Vec grad = load(grads.data + position * grads.row_stride + channel, lanes);
      const float* pixel = first + position * taps.position_stride + channel;
#pragma GCC unroll 4
      for (int at = 0; at < kColumns; ++at)
        totals[at] += grad * load(pixel + at * taps.column_stride, lanes);
    }
#pragma GCC unroll 4
    for (int at = 0; at < kColumns; ++at) {
      float* sum = sums.data + at * sums.row_stride + channel;
      store(sum, load(sum) + totals[at]);
    }
  }
}

static void correlate_taps(const Taps& taps, const Matrix& grads, int64_t positions,
                           const Block& sums) {
  static constexpr decltype(&correlate_columns<1>) kByCount[]{
      correlate_columns<1>, correlate_columns<2>, correlate_columns<3>, correlate_columns<4>};
  for (int64_t column = 0; column < taps.columns; column += 4) {
    const int64_t count = lesser(4, taps.columns - column);
    kByCount[count - 1](
        taps, taps.first + column * taps.column_stride, grads, positions,
        {sums.data + column * sums.row_stride, sums.row_stride, count, sums.columns});
  }
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
