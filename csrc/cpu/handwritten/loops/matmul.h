// The matmul micro-kernels, which accumulate one tile of the result in registers.
#pragma once

#include "cpu/handwritten/loops/words.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

// A tile this narrow takes two strips, or it would be bound by the latency of its accumulators.
constexpr int64_t kMaxTallVectors = kPanelVectors / 2;

template <typename Products>
constexpr bool kHasStarts = requires { Products::start_of; };

struct TileStart {
  const float* left;
  const float* right;
  float* out;
  const uint32_t* sums;  // of each row, if the words need that
  // Memory to prefetch, and how many lines of it for each kLineFloats steps.
  const float* ahead;
  int64_t lines_ahead;
};

template <typename Products, int kRows, int kVectors>
[[gnu::always_inline]] static inline void store_tile_sums(
    const typename Products::Sum (&sums)[kRows][kVectors], float* first, int64_t out_stride,
    bool accumulates) {
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      float* to = first + row * out_stride + vector * kLanes;
      const auto sum = Vec(sums[row][vector]);
      store(to, accumulates ? Products::join(load(to), sum) : sum);
    }
  }
}

template <typename Products, int kRows, int kVectors>
[[gnu::noinline]] static void multiply_tile(const Strips& left, const Panels& right, int64_t k,
                                            const Block& out, bool accumulates,
                                            const TileStart& start) {
  using Sum = Products::Sum;
  Sum sums[kRows][kVectors];
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (Sum& sum : sums[row]) sum = kHasStarts<Products> ? Sum(Bits{} + start.sums[row]) : Sum{};
  }
  constexpr int kStrips = (kRows + kStripRows - 1) / kStripRows;
  const float* columns[2]{start.left, start.left + left.strip_stride};
  const float* line = start.right;
  const float* ahead = start.ahead;
  const int64_t row_stride = left.row_stride;
  const int64_t left_step = left.k_stride;
  const int64_t right_step = right.k_stride;
  const auto left_of = [&] [[gnu::always_inline]] (int row) {
    return columns[row / kStripRows] + row % kStripRows * row_stride;
  };
  const auto add_step = [&] [[gnu::always_inline]] () {
    Vec factors[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector)
      factors[vector] = load(line + vector * kLanes);
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const Vec factor = splat_word<Products::kFloats>(left_of(row));
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector)
        Products::add(sums[row][vector], factor, factors[vector]);
    }
    for (int strip = 0; strip < kStrips; ++strip) columns[strip] += left_step;
    line += right_step;
  };
  for (; k >= kLineFloats; k -= kLineFloats) {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row)
      __builtin_prefetch(left_of(row) + kStrips * left.strip_stride, 0, 2);
#pragma GCC unroll 1
    for (int64_t count = start.lines_ahead; count > 0; --count, ahead += kLineFloats)
      __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 4
    for (int step = 0; step < kLineFloats; ++step) add_step();
  }
#pragma GCC unroll 1
  for (; k > 0; --k) add_step();
  store_tile_sums<Products>(sums, start.out, out.row_stride, accumulates);
}

using TileFunction = decltype(&multiply_tile<FloatProducts, 1, 1>);

template <typename Products, int... kIndex>
static inline TileFunction tile_for(int64_t rows, int64_t vectors,
                                    std::integer_sequence<int, kIndex...> /*all*/) {
  static constexpr TileFunction kTiles[]{
      multiply_tile<Products, kIndex / kPanelVectors + 1, kIndex % kPanelVectors + 1>...};
  if (rows <= kStripRows) return kTiles[(rows - 1) * kPanelVectors + vectors - 1];
  return vectors == 1 ? multiply_tile<Products, 2 * kStripRows, 1>
                      : multiply_tile<Products, 2 * kStripRows, kMaxTallVectors>;
}

[[gnu::always_inline]] static inline void fetch_tile(const Matrix& matrix, int64_t first_row,
                                                     int64_t rows, int64_t column,
                                                     int64_t vectors) {
  for (int64_t row = first_row; matrix.data != nullptr && row < first_row + rows; ++row) {
    for (int64_t at = 0; at < vectors * kLanes; at += kLineFloats) {
      __builtin_prefetch(matrix.data + row * matrix.row_stride + column + at, 0, 2);
    }
  }
}

template <typename Products>
static void multiply(const Strips& left, const Panels& right, int64_t k, const Block& out,
                     bool accumulates, const Neighbours& neighbours) {
  const int64_t width = out.columns * Products::kFloats;
  const bool is_narrow = width <= kMaxTallVectors * kLanes;
  const int64_t share = neighbours.strips == 0 ? 0 : (kPanel - 1) / neighbours.strips + 1;
  for (int64_t strip = 0, row = 0; row < out.rows; row = strip * kStripRows) {
    const int64_t strips = is_narrow && row + 2 * kStripRows <= out.rows ? 2 : 1;
    const int64_t rows = lesser(strips * kStripRows, out.rows - row);
    const float* first = left.data + strip * left.strip_stride;
    uint32_t sums[2 * kStripRows];
    if constexpr (kHasStarts<Products>) {
      for (int64_t at = 0; at < rows; ++at) {
        sums[at] = Products::start_of(
            first + at / kStripRows * left.strip_stride + at % kStripRows * left.row_stride,
            left.k_stride, k);
      }
    }
    const int64_t done = (neighbours.first_strip + strip) * share;
    const int64_t lines = lesser(strips * share, kPanel - done);
    for (int64_t panel = 0, column = 0; column < width; ++panel, column += kPanel) {
      const int64_t vectors = lesser(kPanelVectors, (width - column + kLanes - 1) / kLanes);
      fetch_tile(neighbours.stored, row, rows, column, vectors);
      fetch_tile(neighbours.loaded, row, rows, column, vectors);
      const float* line = right.data + panel * right.panel_stride;
      tile_for<Products>(rows, vectors,
                         std::make_integer_sequence<int, kStripRows * kPanelVectors>())(
          left, right, k, out, accumulates,
          {first, line, out.data + row * out.row_stride + column, sums,
           line + neighbours.next_right + done * k, lines});
    }
    strip += strips;
  }
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
