#include "operators/windows.h"

namespace kiln {

std::optional<Dims> slide(const at::Tensor& input, int64_t channels, Sliding window) {
  const size_t axes = input.sizes().size() - 2;
  for (Dims* numbers : {&window.size, &window.stride, &window.padding, &window.dilation}) {
    if (numbers->size() == 1) numbers->resize(axes, int64_t{numbers->front()});
    if (numbers->size() != axes) return std::nullopt;
  }
  Dims sizes{input.size(0), channels};
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t stride = window.stride[axis];
    const int64_t end = input.sizes()[2 + axis] + window.padding[axis];
    const int64_t reach = window.dilation[axis] * (window.size[axis] - 1) + 1;
    const int64_t room = end + window.padding[axis] - reach;
    if (window.size[axis] < 1 || stride < 1 || window.dilation[axis] < 1 ||
        window.padding[axis] < 0 || room + (window.rounds_up ? stride - 1 : 0) < 0) {
      return std::nullopt;
    }
    int64_t last = window.rounds_up ? divide_up(room, stride) : room / stride;
    // It must not start beyond the input.
    if (window.rounds_up && last * stride >= end) --last;
    sizes.push_back(last + 1);
  }
  return sizes;
}

}  // namespace kiln
