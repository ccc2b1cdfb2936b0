#include "operators/windows.h"

#include <algorithm>

namespace kiln {

bool fill_axes(Dims& numbers, size_t axes) {
  if (numbers.size() == 1) numbers.resize(axes, int64_t{numbers.front()});
  return numbers.size() == axes;
}

bool Sliding::fill_axes(size_t axes) {
  const auto fills = [&](Dims& numbers, int64_t least) {
    return kiln::fill_axes(numbers, axes) && std::ranges::min(numbers) >= least;
  };
  return fills(size, 1) && fills(stride, 1) && fills(padding, 0) && fills(dilation, 1);
}

std::optional<Dims> slide(const at::Tensor& input, int64_t channels, Sliding window) {
  const size_t axes = input.sizes().size() - 2;
  if (!window.fill_axes(axes)) return std::nullopt;
  Dims sizes{input.size(0), channels};
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t stride = window.stride[axis];
    const int64_t end = input.sizes()[2 + axis] + window.padding[axis];
    const int64_t room = end + window.padding[axis] - window.reach(axis);
    if (room + (window.rounds_up ? stride - 1 : 0) < 0) return std::nullopt;
    int64_t last = window.rounds_up ? divide_up(room, stride) : room / stride;
    // It must not start beyond the input.
    if (window.rounds_up && last * stride >= end) --last;
    sizes.push_back(last + 1);
  }
  return sizes;
}

}  // namespace kiln
