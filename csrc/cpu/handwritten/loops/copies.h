// Copies between layouts, mainly into the packed layouts that matmuls read.
#pragma once

#include "cpu/handwritten/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

// The hardware prefetcher follows neither long strides nor short rows, so rows are prefetched this
// far ahead.
constexpr int64_t kRowsAhead = 8;

static inline void copy_row(const float* from, float* to, int64_t count) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    store(to + at, load(from + at));
    // Keeps the compiler from calling memcpy, which is slow for a few vectors.
    asm("" : "+r"(at));
  }
  if (at < count) store(to + at, load(from + at, count - at), count - at);
}

static void add_to(const float* from, int64_t count, float* to) {
  for (int64_t at = 0; at < count; at += kLanes) store(to + at, load(to + at) + load(from + at));
}

// Up to a vector of columns, which are dense in `from`. next_row() tells where each row goes. Here
// and below, a number takes kFloats floats.
template <int64_t kFloats = 1, typename NextRow>
static inline void copy_transposed(const float* from, int64_t from_stride, NextRow next_row,
                                   int64_t rows, int64_t columns) {
  constexpr int64_t kSide = kLanes / kFloats;
  Vec square[kSide];
  int64_t row = 0;
  for (; columns == kSide && row + kSide <= rows; row += kSide, from += kLanes) {
#pragma GCC unroll 16
    for (int64_t line = 0; line < kSide; ++line) {
      square[line] = load(from + line * from_stride);
      __builtin_prefetch(from + (line + kSide) * from_stride, 0, 2);
    }
    transpose(square);
#pragma GCC unroll 16
    for (const Vec& line : square) store(next_row(), line);
  }
  for (; row < rows; row += kSide, from += kLanes) {
    const int64_t count = lesser(kSide, rows - row);
#pragma GCC unroll 16
    for (int64_t line = 0; line < kSide; ++line) {
      square[line] = line < columns ? load(from + line * from_stride, count * kFloats) : Vec{};
    }
    transpose(square);
#pragma GCC unroll 16
    for (int64_t line = 0; line < kSide; ++line) {
      if (line < count) store(next_row(), square[line], columns * kFloats);
    }
  }
}

template <int64_t kFloats>
static void copy(const Matrix& from, const Block& to) {
  constexpr int64_t kSide = kLanes / kFloats;
  if (from.column_stride == kFloats) {
    for (int64_t row = 0; row < to.rows; ++row) {
      copy_row(from.data + row * from.row_stride, to.data + row * to.row_stride,
               to.columns * kFloats);
    }
  } else if (from.row_stride == kFloats) {
    for (int64_t column = 0; column < to.columns; column += kSide) {
      const auto next_row = [row = to.data + column * kFloats - to.row_stride,
                             stride = to.row_stride]() mutable { return row += stride; };
      copy_transposed<kFloats>(from.data + column * from.column_stride, from.column_stride,
                               next_row, to.rows, lesser(kSide, to.columns - column));
    }
  } else {
    const Matrix source = from;
    const Block target = to;
    for (int64_t row = 0; row < target.rows; ++row) {
      for (int64_t column = 0; column < target.columns; ++column) {
        __builtin_memcpy(target.data + row * target.row_stride + column * kFloats,
                         source.data + row * source.row_stride + column * source.column_stride,
                         kFloats * sizeof(float));
      }
    }
  }
}

static void copy_taps(const Matrix& from, int64_t taps, const Block& to) {
  const int64_t row_stride = to.row_stride;
  const int64_t tap_stride = to.rows / taps * row_stride;
  for (int64_t column = 0; column < to.columns; column += kLanes) {
    const auto next_row = [=, channel = to.data + column, tap = int64_t{0}]() mutable {
      float* row = channel + tap * tap_stride;
      if (++tap == taps) {
        tap = 0;
        channel += row_stride;
      }
      return row;
    };
    copy_transposed(from.data + column * from.column_stride, from.column_stride, next_row, to.rows,
                    lesser(kLanes, to.columns - column));
  }
}

static void copy_runs(const float* first_pixel, int64_t pixel_stride, const Run* runs,
                      int64_t run_count, const Block& to) {
  for (int64_t index = 0; index < run_count; ++index) {
    const Run run = runs[index];
    for (int64_t row = 0; row < to.rows; ++row) {
      copy_row(first_pixel + row * pixel_stride + run.from, to.data + row * to.row_stride + run.to,
               run.count);
    }
  }
}

template <int64_t kFloats>
static Panels pack_panels(const Matrix& from, int64_t k, int64_t columns, float* to) {
  constexpr int64_t kColumns = kPanel / kFloats;
  const int64_t panel_stride = k * kPanel;
  int64_t column = 0;
  if (from.column_stride == kFloats) {
    const int64_t panels = columns / kColumns;
    for (int64_t row = 0; row < k; ++row) {
      const float* line = from.data + row * from.row_stride;
      for (int64_t panel = 0; panel < panels; ++panel, line += kPanel) {
        for (int64_t at = 0; at < kPanel; at += kLanes) {
          if (at % kLineFloats == 0)
            __builtin_prefetch(line + kRowsAhead * from.row_stride + at, 0, 2);
          store(to + panel * panel_stride + row * kPanel + at, load(line + at));
        }
      }
    }
    column = panels * kColumns;
  }
  for (; column < columns; column += kColumns) {
    const Block panel{to + column * kFloats * k, kPanel, k, lesser(kColumns, columns - column)};
    const int64_t width = panel.columns * kFloats;
    for (int64_t row = 0; width % kLanes != 0 && row < k; ++row) {
      store(panel.data + row * kPanel + width / kLanes * kLanes, Vec{});
    }
    copy<kFloats>({from.data + column * from.column_stride, from.row_stride, from.column_stride},
                  panel);
  }
  return {to, kPanel, panel_stride};
}

template <int64_t kFloats>
static Strips pack_strips(const Matrix& from, int64_t rows, int64_t k, float* to) {
  // Six doubles need no padding to be moved in whole pieces.
  constexpr int64_t kStrip = kStripRows * kFloats;
  constexpr int64_t kWidth = kFloats == 1 ? kPackedStripWidth : kStrip;
  const int64_t floats = rows * kFloats;
  const int64_t strip_stride = packed_strip_floats(k * kFloats);
  // A whole piece may be read of every strip but the last.
  const int64_t inner_strips = floats < kWidth ? 0 : (floats - kWidth) / kStrip + 1;
  for (int64_t step = 0; step < k; ++step) {
    const float* line = from.data + step * from.column_stride;
    for (int64_t at = 0; at < floats + kLineFloats - 1; at += kLineFloats) {
      __builtin_prefetch(line + 2 * kRowsAhead * from.column_stride + lesser(at, floats - 1), 0, 2);
    }
    float* piece = to + step * kWidth;
    for (int64_t strip = 0; strip < inner_strips; ++strip, piece += strip_stride) {
      __builtin_memcpy(piece, line + strip * kStrip, kWidth * sizeof(float));
    }
    for (int64_t at = inner_strips * kStrip; at < floats; at += kStrip, piece += strip_stride) {
      if (floats - at >= kStrip) {
        __builtin_memcpy(piece, line + at, kStrip * sizeof(float));
      } else {
        copy_row(line + at, piece, floats - at);
      }
    }
  }
  return {to, kFloats, kWidth, strip_stride};
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
