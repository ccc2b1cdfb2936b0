// Sums of products, a tile of registers at a time.
#pragma once

#include "cpu/routines/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

struct TileStart {
  const float* left;
  const float* right;
  float* out;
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
  const auto add_step = [&] {
    Vec factors[kVectors];
    for (int vector = 0; vector < kVectors; ++vector)
      factors[vector] = load(line + vector * kLanes);
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = splat(column[row * row_stride]);
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] += factor * factors[vector];
    }
    column += left_step;
    line += right_step;
  };
  for (; depth >= kLineFloats; depth -= kLineFloats) {
    for (int row = 0; row < kRows; ++row)
      __builtin_prefetch(column + left.strip_stride + row * row_stride, 0, 2);
#pragma GCC unroll 4
    for (int step = 0; step < kLineFloats; ++step) add_step();
  }
#pragma GCC unroll 1
  for (; depth > 0; --depth) add_step();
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

[[gnu::always_inline]] static inline void fetch_tile(const Matrix& matrix, int64_t first_row,
                                                     int64_t rows, int64_t column,
                                                     int64_t vectors) {
  for (int64_t row = first_row; matrix.data != nullptr && row < first_row + rows; ++row) {
    for (int64_t at = 0; at < vectors * kLanes; at += kLineFloats) {
      __builtin_prefetch(matrix.data + row * matrix.row_stride + column + at, 0, 2);
    }
  }
}

static void multiply(const Strips& left, const Panels& right, int64_t depth, const Block& out,
                     bool accumulates, const Neighbours& neighbours) {
  static constexpr Tiles<std::make_integer_sequence<int, kStripRows * kPanelVectors>> kTiles;
  const auto run_tile = [&](int64_t strip, int64_t panel) {
    const int64_t row = strip * kStripRows;
    const int64_t column = panel * kPanel;
    const int64_t rows = lesser(kStripRows, out.rows - row);
    const int64_t vectors = lesser(kPanelVectors, (out.columns - column + kLanes - 1) / kLanes);
    fetch_tile(neighbours.stored, row, rows, column, vectors);
    fetch_tile(neighbours.loaded, row, rows, column, vectors);
    kTiles.functions[(rows - 1) * kPanelVectors + vectors - 1](
        left, right, depth, out, accumulates,
        {left.data + strip * left.strip_stride, right.data + panel * right.panel_stride,
         out.data + row * out.row_stride + column});
  };
  const int64_t strips = (out.rows + kStripRows - 1) / kStripRows;
  const int64_t panels = (out.columns + kPanel - 1) / kPanel;
  for (int64_t strip = 0; strip < strips; ++strip) {
    for (int64_t panel = 0; panel < panels; ++panel) run_tile(strip, panel);
  }
}

constexpr int64_t kDotColumns = 4;

template <int kRows, int kColumns>
static void dot_tile(const float* left, int64_t left_stride, const float* right,
                     int64_t right_stride, int64_t depth, float* out, int64_t out_stride,
                     int64_t gap) {
  Vec sums[kRows][kColumns] = {};
  const auto add = [&](int64_t at, const auto& read) {
    for (int column = 0; column < kColumns; ++column) {
      const Vec factor = read(right + column * gap * right_stride + at);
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
      out[row * out_stride + column * gap] = sum_of(sums[row][column]);
  }
}

template <int kColumns>
static void dot_columns(const Matrix& left, const float* right, int64_t right_stride, int64_t depth,
                        float* out, const Block& block, int64_t gap) {
  int64_t row = 0;
  for (; row + 2 <= block.rows; row += 2) {
    dot_tile<2, kColumns>(left.data + row * left.row_stride, left.row_stride, right, right_stride,
                          depth, out + row * block.row_stride, block.row_stride, gap);
  }
  if (row < block.rows) {
    dot_tile<1, kColumns>(left.data + row * left.row_stride, 0, right, right_stride, depth,
                          out + row * block.row_stride, 0, gap);
  }
}

static void dots(const Matrix& left, const Matrix& right, int64_t depth, const Block& out) {
  // Columns that are summed together lie `gap` apart: memory serves several streams faster than
  // one.
  const int64_t gap = out.columns / kDotColumns;
  for (int64_t column = 0; column < gap; ++column) {
    dot_columns<kDotColumns>(left, right.data + column * right.row_stride, right.row_stride, depth,
                             out.data + column, out, gap);
  }
  for (int64_t column = gap * kDotColumns; column < out.columns; ++column) {
    dot_columns<1>(left, right.data + column * right.row_stride, right.row_stride, depth,
                   out.data + column, out, gap);
  }
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
