// Which pixels of an image a position of a pooled or upsampled one takes, along one axis.
#pragma once

#include <algorithm>
#include <cstdint>

namespace kiln {

enum class Sampling : uint8_t {
  Window,        // an average counts the pixels inside the image
  PaddedWindow,  // it counts the padding too
  Adaptive,      // the pixels that the position's share of the image touches
  Nearest,
  NearestCenter,
  Linear,
  LinearCorners,  // the first and last pixels keep their places
};

inline bool is_pooling(Sampling sampling) { return sampling <= Sampling::Adaptive; }
inline bool is_linear(Sampling sampling) { return sampling >= Sampling::Linear; }

// The place within a pixel that stands for it.
inline double anchor_of(Sampling sampling) {
  return sampling == Sampling::NearestCenter || sampling == Sampling::Linear ? 0.5 : 0;
}

// One axis of an upsampling. Its arithmetic rounds as eager's does.
struct UpsampledAxis {
  Sampling sampling;
  int64_t pixels;
  int64_t positions;
  double scale;  // the sizes decide unless it is positive

  // The pixels from one position to the next.
  template <typename Real>
  Real step() const {
    if (sampling == Sampling::LinearCorners)
      return positions > 1 ? static_cast<Real>(pixels - 1) / static_cast<Real>(positions - 1) : 0;
    return scale > 0 ? static_cast<Real>(1 / scale)
                     : static_cast<Real>(pixels) / static_cast<Real>(positions);
  }

  // Eager rounds to float before it takes the floor, whatever the dtype.
  int64_t pixel_at(double place) const {
    return static_cast<int64_t>(
        std::min(static_cast<float>(place), static_cast<float>(pixels - 1)));
  }

  int64_t nearest(int64_t position) const {
    return pixel_at((static_cast<double>(position) + anchor_of(sampling)) * step<float>());
  }
};

}  // namespace kiln
