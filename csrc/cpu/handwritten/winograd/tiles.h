// How images are split into tiles of 2x2 results, and how transformed tiles are laid out in memory.
#pragma once

#include <algorithm>

#include "cpu/handwritten/patches.h"

namespace kiln::cpu::winograd {

inline constexpr int64_t kTaps = 9;
// The elements of a transformed tile. Each takes one matmul.
inline constexpr int64_t kPoints = 16;
// Added to strides, so that rows and points do not map to the same cache sets.
inline constexpr int64_t kSkew = 16;

// A matrix for each point.
struct Points {
  float* data;
  int64_t row_stride;
  int64_t point_stride;

  static Points of(int64_t rows, int64_t row_stride, float* data = nullptr) {
    return {data, row_stride, rows * row_stride + kSkew};
  }
  int64_t floats() const { return kPoints * point_stride; }
  Points at(float* memory) const { return {memory, row_stride, point_stride}; }
  float* operator[](int64_t point) const { return data + point * point_stride; }

  // One for each row, from this element on.
  template <typename Float = float>
  Squares<Float> squares(int64_t row = 0, int64_t column = 0) const {
    return {data + row * row_stride + column, 4 * point_stride, point_stride, row_stride};
  }
};

// Neighbouring tiles in one line of an image.
struct Stretch {
  int64_t image;
  int64_t y;  // of the first tile's first result
  int64_t x;
  Range tiles;  // counted from the start of their group
};

class Tiling {
 public:
  explicit Tiling(const Handwritten& handwritten)
      : images_(handwritten.arrays[0].sizes[0]),
        down_(divide_up(handwritten.window.positions[0], 2)),
        across_(divide_up(handwritten.window.positions[1], 2)) {}

  int64_t count() const { return images_ * down_ * across_; }

  // The longest that starts `done` tiles into the group.
  Stretch stretch_at(Range group, int64_t done) const {
    const int64_t line = (group.first + done) / across_;
    const int64_t place = (group.first + done) % across_;
    const int64_t count = std::min(across_ - place, group.count - done);
    return {line / down_, line % down_ * 2, place * 2, {done, count}};
  }

  template <typename Visit>
  void for_stretches(Range group, const Visit& visit) const {
    for (int64_t done = 0; done < group.count;) {
      const Stretch stretch = stretch_at(group, done);
      visit(stretch);
      done += stretch.tiles.count;
    }
  }

 private:
  int64_t images_;
  int64_t down_;
  int64_t across_;
};

// Images as the square patches of pixels that tiles read.
struct Source {
  const DenseImages& images;
  Window::Pair origin;
  int64_t side;
  Spread transform;

  int64_t spare_floats(int64_t channels) const { return side * side * channels; }
  void spread(const VectorLoops& loops, const Tiling& tiling, Range group, Range channels,
              const Points& to, float* spare) const;
};

// The input's gradient sees the taps backwards.
inline bool is_flipped(const Window& window) { return window.dilation[0] < 0; }

Source pixels_of(const HandwrittenCall& call, const DenseImages& images);

}  // namespace kiln::cpu::winograd
