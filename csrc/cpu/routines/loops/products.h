// Sums of products, a tile of registers at a time.
#pragma once

#include "cpu/routines/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

struct TileStart {
  const float* left;
  const float* right;
  float* out;
  // Memory that is about to be needed. The tile fetches a line of it for each few steps.
  const float* ahead;
  int64_t ahead_stride;
};

template <int kRows, int kVectors>
[[gnu::noinline]] static void multiply_tile(const Strips& left, const Panels& right, int64_t depth,
                                            const Block& out, bool accumulates,
                                            const TileStart& start) {
  Vec sums[kRows][kVectors] = {};
  const float* column = start.left;
  const float* line = start.right;
  const int64_t row_stride = left.row_stride;
  const int64_t left_step = left.depth_stride;
  const int64_t right_step = right.depth_stride;
  const float* ahead = start.ahead;
  const int64_t ahead_stride = start.ahead_stride;
#pragma GCC unroll 2
  for (int64_t step = 0; step < depth;
       ++step, column += left_step, line += right_step, ahead += ahead_stride) {
    __builtin_prefetch(ahead, 0, 2);
    Vec factors[kVectors];
    for (int vector = 0; vector < kVectors; ++vector)
      factors[vector] = load(line + vector * kLanes);
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = splat(column[row * row_stride]);
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] += factor * factors[vector];
    }
  }
  float* const first = start.out;
  const int64_t out_stride = out.row_stride;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      float* to = first + row * out_stride + vector * kLanes;
      store(to, accumulates ? load(to) + sums[row][vector] : sums[row][vector]);
    }
  }
}

using TileFunction = decltype(&multiply_tile<1, 1>);

// By (rows - 1) * kPanelVectors + vectors - 1.
template <typename Indices>
struct Tiles;
template <int... kIndex>
struct Tiles<std::integer_sequence<int, kIndex...>> {
  TileFunction functions[sizeof...(kIndex)]{
      multiply_tile<kIndex / kPanelVectors + 1, kIndex % kPanelVectors + 1>...};
};

static void multiply(const Strips& left, const Panels& right, int64_t depth, const Block& out,
                     bool accumulates) {
  static constexpr Tiles<std::make_integer_sequence<int, kStripRows * kPanelVectors>> kTiles;
  const float* strip = left.data;
  const int64_t panels = (out.columns + kPanel - 1) / kPanel;
  for (int64_t row = 0; row < out.rows; row += kStripRows, strip += left.strip_stride) {
    const int64_t rows = lesser(kStripRows, out.rows - row);
    TileStart start{strip, right.data, out.data + row * out.row_stride, strip, 0};
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t vectors =
          lesser(kPanelVectors, (out.columns - panel * kPanel + kLanes - 1) / kLanes);
      // Each panel fetches one row of the next strip.
      start.ahead = strip + left.strip_stride + panel % kStripRows * left.row_stride;
      start.ahead_stride = left.depth_stride;
      kTiles.functions[(rows - 1) * kPanelVectors + vectors - 1](left, right, depth, out,
                                                                 accumulates, start);
      start.right += right.panel_stride;
      start.out += kPanel;
    }
  }
}

constexpr int64_t kDotColumns = 4;

template <int kRows, int kColumns>
static void dot_tile(const float* left, int64_t left_stride, const float* right,
                     int64_t right_stride, int64_t depth, float* out, int64_t out_stride) {
  Vec sums[kRows][kColumns] = {};
  const auto add = [&](int64_t at, const auto& read) {
    for (int column = 0; column < kColumns; ++column) {
      const float* line = right + column * right_stride + at;
      __builtin_prefetch(line + kColumns * right_stride);
      const Vec factor = read(line);
      for (int row = 0; row < kRows; ++row)
        sums[row][column] += factor * read(left + row * left_stride + at);
    }
  };
  int64_t at = 0;
  for (; at + kLanes <= depth; at += kLanes) add(at, [](const float* from) { return load(from); });
  if (at < depth) add(at, [&](const float* from) { return load(from, depth - at); });
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column)
      out[row * out_stride + column] = sum_of(sums[row][column]);
  }
}

template <int kColumns>
static void dot_columns(const Matrix& left, const float* right, int64_t right_stride, int64_t depth,
                        float* out, const Block& block) {
  int64_t row = 0;
  for (; row + 2 <= block.rows; row += 2) {
    dot_tile<2, kColumns>(left.data + row * left.row_stride, left.row_stride, right, right_stride,
                          depth, out + row * block.row_stride, block.row_stride);
  }
  if (row < block.rows) {
    dot_tile<1, kColumns>(left.data + row * left.row_stride, 0, right, right_stride, depth,
                          out + row * block.row_stride, 0);
  }
}

static void dots(const Matrix& left, const Matrix& right, int64_t depth, const Block& out) {
  int64_t column = 0;
  for (; column + kDotColumns <= out.columns; column += kDotColumns) {
    dot_columns<kDotColumns>(left, right.data + column * right.row_stride, right.row_stride, depth,
                             out.data + column, out);
  }
  for (; column < out.columns; ++column) {
    dot_columns<1>(left, right.data + column * right.row_stride, right.row_stride, depth,
                   out.data + column, out);
  }
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
