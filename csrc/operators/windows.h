// What convolution and pooling share: a window that slides over images.
#pragma once

#include <optional>

#include "operators/tables.h"

namespace kiln {

// Each has a number for each axis, or one for all.
struct Sliding {
  Dims size;
  Dims stride;
  Dims padding;
  Dims dilation;
  bool rounds_up = false;

  // Gives each a number for each axis. Returns false if the window is invalid.
  bool fill_axes(size_t axes);
  int64_t reach(size_t axis) const { return dilation[axis] * (size[axis] - 1) + 1; }
};

// Repeats a single number. Returns whether there is then one for each axis.
bool fill_axes(Dims& numbers, size_t axes);

// The sizes of the result, unless the window is invalid or does not fit.
std::optional<Dims> slide(const at::Tensor& input, int64_t channels, Sliding window);

inline bool is_image_batch(const at::Tensor& tensor) {
  return is_real(tensor) && tensor.dim() == 4 && tensor.numel() > 0;
}

// One number for both the height and the width, or one for each.
inline Window::Pair pair_argument(const Dims& numbers) { return {numbers.front(), numbers.back()}; }

}  // namespace kiln
