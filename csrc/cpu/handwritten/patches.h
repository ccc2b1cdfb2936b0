// A batch of images as a matrix (im2col), with a row for each position of a window and a column for
// each tap and channel. The matrix is never stored: blocks of it are gathered as they are needed.
#pragma once

#include <c10/core/Allocator.h>

#include "cpu/handwritten/blocked_matmul.h"

namespace kiln::cpu {

// Memory that a hand-written kernel's threads share. It is aligned to a cache line, and not
// cleared.
class Floats {
 public:
  explicit Floats(int64_t count = 0);

  float* data() const { return static_cast<float*>(memory_.get()); }

 private:
  c10::DataPtr memory_;
};

// The pixel that a tap reads, along one axis of the image.
inline int64_t place(const Window& window, size_t axis, int64_t position, int64_t tap) {
  return position * window.stride[axis] + window.origin[axis] + tap * window.dilation[axis];
}

// The part of a range of positions that is on one line of an image.
struct Line {
  int64_t image;
  int64_t y;
  Range across;
  int64_t done;  // the positions before them
};

// Positions are numbered across all images.
template <typename Visit>
void for_each_line(const Window& window, Range positions, const Visit& visit) {
  const auto [height, width] = window.positions;
  const int64_t first = positions.first / width;
  Line line{first / height, first % height, {positions.first % width, 0}, 0};
  for (; line.done < positions.count; line.across.first = 0) {
    line.across.count = std::min(width - line.across.first, positions.count - line.done);
    visit(line);
    line.done += line.across.count;
    if (++line.y < height) continue;
    line.y = 0;
    ++line.image;
  }
}

// Dense channels-last images. They are copied unless they already have that layout.
class DenseImages {
 public:
  DenseImages(const HandwrittenCall& call, size_t array);

  const float* data() const { return data_; }
  // A row for each pixel.
  Matrix matrix() const { return {data_, channels, 1}; }
  // The channels of a pixel, or null outside the image.
  const float* pixel(int64_t image, int64_t y, int64_t x) const {
    if (y < 0 || y >= height || x < 0 || x >= width) return nullptr;
    return data_ + ((image * height + y) * width + x) * channels;
  }
  // The pixel that one tap of a window sees from a position of the result.
  const float* tap(const Window& window, int64_t image, Window::Pair position,
                   Window::Pair tap) const {
    return pixel(image, place(window, 0, position[0], tap[0]),
                 place(window, 1, position[1], tap[1]));
  }

  int64_t count;
  int64_t channels;
  int64_t height;
  int64_t width;

 private:
  Floats copy_;
  const float* data_;
};

// Each group of channels has a matrix. Its columns are ordered by run of channels, then by tap,
// then by channel. The last run may be short.
class Patches {
 public:
  Patches(const HandwrittenCall& call, const DenseImages& images, int64_t channel_run);

  int64_t rows() const { return images_.count * window_.positions[0] * window_.positions[1]; }
  int64_t columns() const { return channels_ * taps(); }
  int64_t taps() const { return window_.taps[0] * window_.taps[1]; }
  // Whether the patches are just the pixels.
  bool are_pixels() const;
  Matrix pixels(int64_t group) const { return starting_at(images_.matrix(), 0, group * channels_); }

  // The block that starts at this row and column.
  void gather(int64_t group, int64_t row, int64_t column, const Block& to) const;

 private:
  // The channels of one tap.
  struct Piece {
    Run run;
    int64_t down;
    int64_t across;
  };
  using Pieces = c10::SmallVector<Piece, 64>;

  Pieces pieces_of(int64_t group, Range columns) const;
  void gather_line(const Pieces& pieces, int64_t image, int64_t y, int64_t x,
                   const Block& to) const;

  const VectorLoops& loops_;
  const DenseImages& images_;
  const Window& window_;
  int64_t channels_;  // of a group
  int64_t channel_run_;
};

}  // namespace kiln::cpu
