// Tables of the pixels that each position of a pooling or an upsampling takes, along one axis.
#pragma once

#include <vector>

#include "compiler/handwritten.h"
#include "cpu/handwritten/resampling_loops.h"

namespace kiln::cpu {

// The windows of a pooling, as far as they lie inside the image.
std::vector<Span> find_windows(const Handwritten& handwritten, size_t axis, int64_t pixels,
                               int64_t positions);

template <typename Real>
struct TapTable {
  int64_t pixel_count = 0;
  std::vector<Span> spans;  // of each position's taps, which overlapping windows share
  std::vector<int64_t> pixels;
  std::vector<Real> weights;
  std::vector<Real> divisors;  // of each position of an average
  Real initial = 0;

  // For `count` lines, and the positions from `first` to `end`.
  Blend<Real> blend(int64_t count, int64_t length, int64_t first, int64_t end) const {
    return {{count, pixel_count, end - first, length, spans.data() + first},
            pixels.data(),
            weights.data(),
            initial};
  }
};

// For a Resample or its gradient, from an axis of `from` elements to one of `to`. `parameter` is
// the hand-written kernel's for this axis.
template <typename Real>
TapTable<Real> find_taps(const Handwritten& handwritten, size_t axis, int64_t from, int64_t to,
                         double parameter);

}  // namespace kiln::cpu
