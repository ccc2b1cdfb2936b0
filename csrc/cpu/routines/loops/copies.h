// Copies between layouts, above all into the packed ones that products read.
#pragma once

#include "cpu/routines/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

// The hardware follows neither a long stride nor a short row, so rows are fetched this far ahead.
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

// Up to kLanes columns, which are dense in `from`. next_row() tells where each row goes.
template <typename NextRow>
static inline void copy_transposed(const float* from, int64_t from_stride, NextRow next_row,
                                   int64_t rows, int64_t columns) {
  Vec square[kLanes];
  int64_t row = 0;
  for (; columns == kLanes && row + kLanes <= rows; row += kLanes) {
#pragma GCC unroll 16
    for (int64_t line = 0; line < kLanes; ++line) {
      square[line] = load(from + line * from_stride + row);
      __builtin_prefetch(from + (line + kLanes) * from_stride + row, 0, 2);
    }
    transpose(square);
#pragma GCC unroll 16
    for (const Vec& line : square) store(next_row(), line);
  }
  for (; row < rows; row += kLanes) {
    const int64_t count = lesser(kLanes, rows - row);
#pragma GCC unroll 16
    for (int64_t line = 0; line < kLanes; ++line) {
      square[line] = line < columns ? load(from + line * from_stride + row, count) : Vec{};
    }
    transpose(square);
#pragma GCC unroll 16
    for (int64_t line = 0; line < kLanes; ++line) {
      if (line < count) store(next_row(), square[line], columns);
    }
  }
}

static void copy(const Matrix& from, const Block& to) {
  if (from.column_stride == 1) {
    for (int64_t row = 0; row < to.rows; ++row) {
      copy_row(from.data + row * from.row_stride, to.data + row * to.row_stride, to.columns);
    }
  } else if (from.row_stride == 1) {
    for (int64_t column = 0; column < to.columns; column += kLanes) {
      const auto next_row = [row = to.data + column - to.row_stride,
                             stride = to.row_stride]() mutable { return row += stride; };
      copy_transposed(from.data + column * from.column_stride, from.column_stride, next_row,
                      to.rows, lesser(kLanes, to.columns - column));
    }
  } else {
    for (int64_t row = 0; row < to.rows; ++row) {
      for (int64_t column = 0; column < to.columns; ++column) {
        to.data[row * to.row_stride + column] =
            from.data[row * from.row_stride + column * from.column_stride];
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

static Panels pack_panels(const Matrix& from, int64_t depth, int64_t columns, float* to) {
  const int64_t panel_stride = depth * kPanel;
  int64_t column = 0;
  if (from.column_stride == 1) {
    const int64_t panels = columns / kPanel;
    for (int64_t row = 0; row < depth; ++row) {
      const float* line = from.data + row * from.row_stride;
      for (int64_t panel = 0; panel < panels; ++panel, line += kPanel) {
        for (int64_t at = 0; at < kPanel; at += kLanes) {
          if (at % kLineFloats == 0)
            __builtin_prefetch(line + kRowsAhead * from.row_stride + at, 0, 2);
          store(to + panel * panel_stride + row * kPanel + at, load(line + at));
        }
      }
    }
    column = panels * kPanel;
  }
  for (; column < columns; column += kPanel) {
    const Block panel{to + column * depth, kPanel, depth, lesser(kPanel, columns - column)};
    for (int64_t row = 0; panel.columns % kLanes != 0 && row < depth; ++row) {
      store(panel.data + row * kPanel + panel.columns / kLanes * kLanes, Vec{});
    }
    copy({from.data + column * from.column_stride, from.row_stride, from.column_stride}, panel);
  }
  return {to, kPanel, panel_stride};
}

static Strips pack_strips(const Matrix& from, int64_t rows, int64_t depth, float* to) {
  constexpr int64_t kWidth = kPackedStripWidth;
  const int64_t strip_stride = packed_strip_floats(depth);
  // A whole piece may be read of every strip but the last.
  const int64_t inner_strips = rows < kWidth ? 0 : (rows - kWidth) / kStripRows + 1;
  for (int64_t step = 0; step < depth; ++step) {
    const float* line = from.data + step * from.column_stride;
    for (int64_t at = 0; at < rows + kLineFloats - 1; at += kLineFloats) {
      __builtin_prefetch(line + 2 * kRowsAhead * from.column_stride + lesser(at, rows - 1), 0, 2);
    }
    float* piece = to + step * kWidth;
    for (int64_t strip = 0; strip < inner_strips; ++strip, piece += strip_stride) {
      __builtin_memcpy(piece, line + strip * kStripRows, kWidth * sizeof(float));
    }
    for (int64_t row = inner_strips * kStripRows; row < rows;
         row += kStripRows, piece += strip_stride) {
      if (rows - row >= kStripRows) {
        __builtin_memcpy(piece, line + row, kStripRows * sizeof(float));
      } else {
        copy_row(line + row, piece, rows - row);
      }
    }
  }
  return {to, 1, kWidth, strip_stride};
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
