// Winograd's transforms for a 3x3 filter and 2x2 results. Each is given for one line of a square,
// and applied down the columns and then along the rows.
#pragma once

#include "cpu/routines/loops/vector.h"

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

static inline void collect_results(const Vec (&in)[4], Vec (&out)[2]) {
  out[0] = in[1] + in[2] + in[0];
  out[1] = in[1] - in[2] + in[3];
}

// The transpose of collect_results.
static inline void spread_grads(const Vec (&in)[2], Vec (&out)[4]) {
  out[0] = in[0];
  out[1] = in[0] + in[1];
  out[2] = in[0] - in[1];
  out[3] = in[1];
}

// The transpose of spread_taps.
static inline void collect_taps(const Vec (&in)[4], Vec (&out)[3]) {
  out[0] = (in[1] + in[2]) * 0.5F + in[0];
  out[1] = (in[1] - in[2]) * 0.5F;
  out[2] = (in[1] + in[2]) * 0.5F + in[3];
}

// Returns the sum of the results.
template <auto kLine, int kIn, int kOut>
[[gnu::always_inline]] static inline Vec transform_square(const Squares<const float>& from,
                                                          const Squares<float>& to) {
  Vec columns[kIn][kOut];
  Vec in[kIn];
#pragma GCC unroll 4
  for (int column = 0; column < kIn; ++column) {
#pragma GCC unroll 4
    for (int row = 0; row < kIn; ++row)
      in[row] = load(from.data + row * from.down + column * from.across);
    kLine(in, columns[column]);
  }
  Vec sum{};
#pragma GCC unroll 4
  for (int row = 0; row < kOut; ++row) {
    Vec out[kOut];
#pragma GCC unroll 4
    for (int column = 0; column < kIn; ++column) in[column] = columns[column][row];
    kLine(in, out);
#pragma GCC unroll 4
    for (int column = 0; column < kOut; ++column) {
      store(to.data + row * to.down + column * to.across, out[column]);
      sum += out[column];
    }
  }
  return sum;
}

template <auto kLine, int kIn, int kOut>
static bool transform(const Squares<const float>& from, const Squares<float>& to, int64_t count,
                      int64_t channels) {
  Squares<const float> in = from;
  Squares<float> out = to;
  Vec zeros{};
  for (; count > 0; --count) {
    for (int64_t at = 0; at < channels; at += kLanes, in.data += kLanes, out.data += kLanes) {
      const Vec sum = transform_square<kLine, kIn, kOut>(in, out);
      if (kOut < kIn) zeros += sum * 0.0F;
    }
    in.data += in.next - channels;
    out.data += out.next - channels;
  }
  return sum_of(zeros) == 0;
}

}  // namespace kiln::cpu
// NOLINTEND(modernize-avoid-c-arrays)
