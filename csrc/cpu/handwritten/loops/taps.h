// Depthwise sums over the taps of a window, with one channel in each lane.
#pragma once

#include "cpu/handwritten/loops/vector.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): see table.h
namespace kiln::cpu {

// With a row of weights and a pixel, these sums fill AVX2's registers.
constexpr int64_t kSlidingPositions = 8;
constexpr int64_t kMaxSlidingTaps = 7;
constexpr int64_t kMaxStridedTaps = 3;

// How many of the pixels at start, start + step and so on lie before `end`.
static inline int64_t pixels_before(int64_t end, int64_t start, int64_t step) {
  if (end <= start) return 0;
  return step == 1 ? end - start : (end - start + step - 1) / step;
}

// Some positions, and some neighbouring taps of each row, which see evenly spaced pixels.
struct Slide {
  const float* pixel;  // the first, which may lie outside the image
  int64_t pixel_step;
  int64_t row_stride;
  int64_t rows;
  uint32_t inside;  // a bit for each pixel that is needed, and lies inside
  Matrix weights;
  Block out;
  bool accumulates;
};

[[gnu::always_inline]] static inline void store_slide(const Slide& slide, int64_t channel,
                                                      const Vec (&sums)[kSlidingPositions]) {
  float* to = slide.out.data + channel;
#pragma GCC unroll 8
  for (int at = 0; at < kSlidingPositions; ++at, to += slide.out.row_stride) {
    if (at == slide.out.rows) break;
    store(to, slide.accumulates ? load(to) + sums[at] : sums[at]);
  }
}

// Position p sees pixel p * kStride + t in tap t, so each pixel is loaded once for all its taps.
template <int kTaps, int kStride>
[[gnu::always_inline]] static inline void slide_lanes(const Slide& slide, int64_t channel,
                                                      int64_t lanes) {
  Vec sums[kSlidingPositions] = {};
  const float* line = slide.pixel + channel;
  const float* weights = slide.weights.data + channel;
#pragma GCC unroll 1
  for (int64_t row = slide.rows; row > 0; --row) {
    Vec factors[kTaps];
#pragma GCC unroll 8
    for (int tap = 0; tap < kTaps; ++tap)
      factors[tap] = load(weights + tap * slide.weights.column_stride);
    const float* pixel = line;
    uint32_t inside = slide.inside;
#pragma GCC unroll 32
    for (int at = 0; at < (kSlidingPositions - 1) * kStride + kTaps; ++at) {
      // Otherwise the compiler keeps an address and a flag for each pixel on the stack.
      asm("" : "+r"(pixel), "+r"(inside));
      if (__builtin_expect(inside >> at & 1, 1) != 0) {
        const Vec value = kTaps > 1 ? held(load(pixel, lanes)) : load(pixel, lanes);
#pragma GCC unroll 8
        for (int tap = at % kStride; tap < kTaps; tap += kStride) {
          if (tap <= at && at - tap < kSlidingPositions * kStride)
            sums[(at - tap) / kStride] += factors[tap] * value;
        }
      }
      pixel += slide.pixel_step;
    }
    line += slide.row_stride;
    weights += slide.weights.row_stride;
  }
  store_slide(slide, channel, sums);
}

template <int kTaps, int kStride>
static void slide_channels(const Slide& given) {
  const Slide slide = given;
  // AVX-512 masks a load at no cost, so it needs the code only once.
  const int64_t whole = kLanes == 16 ? 0 : slide.out.columns / kLanes * kLanes;
  for (int64_t channel = 0; channel < whole; channel += kLanes)
    slide_lanes<kTaps, kStride>(slide, channel, kLanes);
  for (int64_t channel = whole; channel < slide.out.columns; channel += kLanes) {
    slide_lanes<kTaps, kStride>(
        slide, channel, lesser(kLanes == 16 ? kLanes : kLanes - 1, slide.out.columns - channel));
  }
}

// For a few positions, which are `spacing` apart from this one on.
static inline void weigh_positions(const Taps& taps, const Matrix& weights, const Block& out,
                                   int64_t position) {
  static constexpr decltype(&slide_channels<1, 1>) kByStride[2][kMaxSlidingTaps]{
      {slide_channels<1, 1>, slide_channels<2, 1>, slide_channels<3, 1>, slide_channels<4, 1>,
       slide_channels<5, 1>, slide_channels<6, 1>, slide_channels<7, 1>},
      {nullptr, slide_channels<2, 2>, slide_channels<3, 2>}};
  const int64_t most_strided = taps.stride == 2 && taps.dilation == 1 ? kMaxStridedTaps : 1;
  const int64_t most = taps.stride == 1 ? kMaxSlidingTaps : most_strided;
  for (int64_t column = 0; column < taps.columns; column += most) {
    const int64_t count = lesser(most, taps.columns - column);
    const int64_t stride = count > 1 ? taps.stride : 1;
    const int64_t step = stride == taps.stride ? taps.dilation : taps.stride;
    const int64_t start = taps.start + position * taps.stride + column * taps.dilation;
    const int64_t needed = (out.rows - 1) * stride + count;
    const auto before = [&](int64_t end) {
      const int64_t pixels =
          start + needed * step <= end ? needed : pixels_before(end, start, step);
      return (1U << lesser(pixels, needed)) - 1;
    };
    kByStride[stride - 1][count - 1](
        {taps.line + start * taps.pixel_stride,
         step * taps.pixel_stride,
         taps.row_stride,
         taps.rows,
         before(taps.width) & ~before(0),
         {weights.data + column * weights.column_stride, weights.row_stride, weights.column_stride},
         out,
         column > 0});
  }
}

static void weigh_taps(const Taps& taps, const Matrix& weights, const Block& out) {
  // With a dilation, positions that are as far apart share their pixels.
  const int64_t spacing = taps.stride == 1 ? taps.dilation : 1;
  for (int64_t first = 0; first < lesser(spacing, out.rows); ++first) {
    int64_t left = pixels_before(out.rows, first, spacing);
    for (int64_t position = first; left > 0;) {
      const int64_t count = left < 2 * kSlidingPositions && left > kSlidingPositions
                                ? left / 2
                                : lesser(left, kSlidingPositions);
      weigh_positions(
          taps, weights,
          {out.data + position * out.row_stride, spacing * out.row_stride, count, out.columns},
          position);
      position += count * spacing;
      left -= count;
    }
  }
}

// One row of kTaps neighbouring taps, which share each load of a gradient.
struct Correlation {
  Taps taps;
  Matrix grads;
  int64_t positions;
  Block sums;
  // Between these positions, every tap lies inside.
  int64_t first_clear;
  int64_t end_of_clear;
};

// With one vector, it has `lanes` channels.
template <int kTaps, int kVectors>
[[gnu::always_inline]] static inline void correlate_lanes(const Correlation& row, int64_t channel,
                                                          int64_t lanes) {
  const Taps& taps = row.taps;
  Vec totals[kTaps][kVectors] = {};
  const float* first = taps.line + taps.start * taps.pixel_stride + channel;
  const float* grad = row.grads.data + channel;
  const int64_t tap_stride = taps.dilation * taps.pixel_stride;
  const auto add = [&] [[gnu::always_inline]] (const auto& is_inside) {
    Vec factors[kVectors];
#pragma GCC unroll 2
    for (int vector = 0; vector < kVectors; ++vector)
      factors[vector] = held(load(grad + vector * kLanes, lanes));
#pragma GCC unroll 8
    for (int tap = 0; tap < kTaps; ++tap) {
      if (!is_inside(tap)) continue;
#pragma GCC unroll 2
      for (int vector = 0; vector < kVectors; ++vector)
        totals[tap][vector] +=
            factors[vector] * load(first + tap * tap_stride + vector * kLanes, lanes);
    }
    first += taps.stride * taps.pixel_stride;
    grad += row.grads.row_stride;
    // Otherwise the compiler keeps an address for each tap on the stack.
    asm("" : "+r"(first));
  };
#pragma GCC unroll 1
  for (int64_t position = 0; position < row.positions; ++position) {
    if (position == row.first_clear) {
#pragma GCC unroll 1
      for (; position < row.end_of_clear; ++position) add([](int /*tap*/) { return true; });
      if (position == row.positions) break;
    }
    const int64_t start = taps.start + position * taps.stride;
    add([&](int tap) {
      return static_cast<uint64_t>(start + tap * taps.dilation) < static_cast<uint64_t>(taps.width);
    });
  }
#pragma GCC unroll 8
  for (int tap = 0; tap < kTaps; ++tap) {
#pragma GCC unroll 2
    for (int vector = 0; vector < kVectors; ++vector) {
      float* sum = row.sums.data + tap * row.sums.row_stride + channel + vector * kLanes;
      store(sum, load(sum) + totals[tap][vector]);
    }
  }
}

template <int kTaps>
static void correlate_channels(const Correlation& given) {
  const Correlation row = given;
  int64_t channel = 0;
  for (; channel + 2 * kLanes <= row.sums.columns; channel += 2 * kLanes)
    correlate_lanes<kTaps, 2>(row, channel, kLanes);
  for (; channel < row.sums.columns; channel += kLanes)
    correlate_lanes<kTaps, 1>(row, channel, lesser(kLanes, row.sums.columns - channel));
}

static void correlate_taps(const Taps& taps, const Matrix& grads, int64_t positions,
                           const Block& sums) {
  static constexpr decltype(&correlate_channels<1>) kByCount[]{
      correlate_channels<1>, correlate_channels<2>, correlate_channels<3>, correlate_channels<4>,
      correlate_channels<5>, correlate_channels<6>, correlate_channels<7>};
  for (int64_t column = 0; column < taps.columns; column += kMaxSlidingTaps) {
    const int64_t count = lesser(kMaxSlidingTaps, taps.columns - column);
    const int64_t start = taps.start + column * taps.dilation;
    const int64_t last = start + (count - 1) * taps.dilation;
    Correlation row{taps,
                    grads,
                    positions,
                    sums,
                    pixels_before(0, start, taps.stride),
                    lesser(positions, pixels_before(taps.width, last, taps.stride))};
    row.taps.start = start;
    row.sums.data += column * sums.row_stride;
    for (int64_t done = 0; done < taps.rows; ++done) {
      kByCount[count - 1](row);
      row.taps.line += taps.row_stride;
      row.sums.data += taps.columns * sums.row_stride;
    }
  }
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
