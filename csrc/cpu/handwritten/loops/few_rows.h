// Matmuls with few rows. They are bound by reading the other operand, which is widened in
// registers.
#pragma once

#include <type_traits>

#include "cpu/handwritten/loops/words.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

constexpr int64_t kDotColumns = 4;
// The hardware's prefetcher starts slowly, and again at each page.
constexpr int64_t kBytesAhead = 1024;

// Sum i is in lane i * kLanes / 4, with the bits that sum_of() gives.
static inline Vec four_sums(Vec first, Vec second, Vec third, Vec fourth) {
  exchange<kLanes / 2>(first, third, AllLanes());
  exchange<kLanes / 2>(second, fourth, AllLanes());
  first += third;
  second += fourth;
  exchange<kLanes / 4>(first, second, AllLanes());
  first += second;
  if constexpr (kLanes > 8) first += partners<2>(first, AllLanes());
  if constexpr (kLanes > 4) first += partners<1>(first, AllLanes());
  return first;
}

// Each vector's sum, as numbers that are `gap` apart.
template <typename Products, int kColumns>
[[gnu::always_inline]] static inline void store_totals(
    const typename Products::Sum (&sums)[kColumns], float* out, int64_t gap) {
  if constexpr (Products::kFloats == 2) {
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column) {
      auto total = Vec(sums[column]);
      total = Products::join(total, partners<2>(total, AllLanes()));
      if constexpr (kLanes > 4)
        total = Products::join(total, partners<4 % kLanes>(total, AllLanes()));
      if constexpr (kLanes > 8)
        total = Products::join(total, partners<8 % kLanes>(total, AllLanes()));
      const double number = Doubles(total)[0];
      __builtin_memcpy(out + 2 * gap * column, &number, sizeof(number));
    }
  } else if constexpr (kColumns == 1) {
    *out = sum_of(sums[0]);
  } else {
    const Vec totals = four_sums(sums[0], sums[1], sums[2], sums[3]);
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column)
      out[column * gap] = totals[column * kLanes / 4];
  }
}

// Its columns are `gap` apart, both among the rows of `right` and in `out`. `k` counts lanes.
template <typename Products, Element kElement, int kRows, int kColumns>
[[gnu::always_inline]] static inline void dot_tile(const Matrix& left, const std::byte* right,
                                                   int64_t row_bytes, int64_t k, float* out,
                                                   int64_t out_stride, int64_t gap) {
  constexpr int64_t kBytes = bytes_of(kElement);
  constexpr int64_t kLine = kLineBytes / kBytes;
  typename Products::Sum sums[kRows][kColumns] = {};
  const auto add = [&] [[gnu::always_inline]] (int64_t at, int64_t count) {
    Vec lefts[kRows];
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const float* from = left.data + row * left.row_stride + at;
      lefts[row] = count == kLanes ? load(from) : load(from, count);
    }
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column) {
      const Vec factor = read<kElement>(right + column * gap * row_bytes + at * kBytes, count);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) Products::add(sums[row][column], factor, lefts[row]);
    }
  };
  int64_t at = 0;
  for (; at + kLine <= k; at += kLine) {
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; ++column)
      __builtin_prefetch(right + column * gap * row_bytes + at * kBytes + kBytesAhead);
#pragma GCC unroll 4
    for (int64_t within = 0; within < kLine; within += kLanes) add(at + within, kLanes);
  }
#pragma GCC unroll 1
  for (; at < k; at += kLanes) add(at, lesser(kLanes, k - at));
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row)
    store_totals<Products>(sums[row], out + row * out_stride, gap);
}

template <Element kElement, int kColumns>
[[gnu::noinline]] static void dot_columns(const Matrix left, const TypedMatrix& right, int64_t k,
                                          const Block out, int64_t first, int64_t gap) {
  constexpr bool kIsDouble = kElement == Element::Double;
  constexpr Element kRead = kIsDouble ? Element::Float : kElement;
  using Products = std::conditional_t<kIsDouble, DoubleProducts, FloatProducts>;
  const int64_t row_bytes = right.row_stride * bytes_of(kElement);
  const int64_t lanes = k * Products::kFloats;
  for (int64_t column = first; column < first + gap; ++column) {
    const std::byte* line = right.data + column * row_bytes;
    for (int64_t row = 0; row < out.rows; row += 2) {
      const Matrix rows{left.data + row * left.row_stride, left.row_stride, 1};
      float* to = out.data + row * out.row_stride + column * Products::kFloats;
      if (row + 1 < out.rows) {
        dot_tile<Products, kRead, 2, kColumns>(rows, line, row_bytes, lanes, to, out.row_stride,
                                               gap);
      } else {
        dot_tile<Products, kRead, 1, kColumns>(rows, line, row_bytes, lanes, to, out.row_stride,
                                               gap);
      }
    }
  }
}

static void dots(const Matrix& left, const TypedMatrix& right, int64_t k, const Block& out) {
  // Columns that are summed together are far apart, because memory serves several streams faster
  // than one.
  const int64_t gap = out.columns / kDotColumns;
  const int64_t gap_bytes = gap * right.row_stride * bytes_of(right.element);
  for (int64_t at = 0; at < lesser(kBytesAhead, gap_bytes); at += kLineBytes) {
    for (int64_t column = 0; column < kDotColumns; ++column)
      __builtin_prefetch(right.data + column * gap_bytes + at);
  }
  const auto run = [&]<Element kElement>() {
    dot_columns<kElement, kDotColumns>(left, right, k, out, 0, gap);
    dot_columns<kElement, 1>(left, right, k, out, gap * kDotColumns, out.columns % kDotColumns);
  };
  right.element == Element::Double ? run.operator()<Element::Double>()
                                   : with_element(right.element, run);
}

// With one vector, it has `lanes` columns.
template <Element kElement, int kRows, int kVectors>
[[gnu::noinline]] static void weigh_tile(const Matrix left, const std::byte* right,
                                         int64_t row_bytes, int64_t k, int64_t lanes, float* out,
                                         int64_t out_stride, bool accumulates) {
  Vec sums[kRows][kVectors] = {};
#pragma GCC unroll 1
  for (int64_t step = 0; step < k; ++step, right += row_bytes) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec factor = read<kElement>(right + vector * kLanes * bytes_of(kElement),
                                        kVectors == 1 ? lanes : kLanes);
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        sums[row][vector] += left.data[row * left.row_stride + step] * factor;
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      float* to = out + row * out_stride + vector * kLanes;
      store(to, accumulates ? load(to) + sums[row][vector] : sums[row][vector]);
    }
  }
}

static void weigh_rows(const Matrix& left, const TypedMatrix& right, int64_t k, const Block& out,
                       bool accumulates) {
  with_element(right.element, [&]<Element kElement>() {
    constexpr int64_t kMaxRows = 3;
    constexpr decltype(&weigh_tile<kElement, 1, 1>) kTiles[kMaxRows][2]{
        {weigh_tile<kElement, 1, 1>, weigh_tile<kElement, 1, 4>},
        {weigh_tile<kElement, 2, 1>, weigh_tile<kElement, 2, 4>},
        {weigh_tile<kElement, 3, 1>, weigh_tile<kElement, 3, 4>}};
    for (int64_t column = 0; column < out.columns;) {
      const bool is_wide = column + 4 * kLanes <= out.columns;
      for (int64_t row = 0; row < out.rows; row += kMaxRows) {
        kTiles[lesser(kMaxRows, out.rows - row) - 1][is_wide](
            {left.data + row * left.row_stride, left.row_stride, 1},
            right.data + column * bytes_of(kElement), right.row_stride * bytes_of(kElement), k,
            lesser(kLanes, out.columns - column), out.data + row * out.row_stride + column,
            out.row_stride, accumulates);
      }
      column += is_wide ? 4 * kLanes : kLanes;
    }
  });
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
