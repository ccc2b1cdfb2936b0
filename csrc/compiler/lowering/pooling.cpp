// Max pooling of images over small windows, which are unrolled.
#include <array>
#include <optional>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

constexpr int64_t kMaxTaps = 9;
// Below this, a float quotient floors as the exact one does.
constexpr int64_t kMaxSide = int64_t{1} << 22;

// From `first`: (self, kernel_size, stride, padding, dilation, ceil_mode)
std::optional<Window> find_window(const Lowerer& lowerer, int first) {
  // The shape rule vouches for a call by setting the dtype.
  if (lowerer.node().promoted == DType::Undefined) return std::nullopt;
  const View input = lowerer.tensor(first);
  const Window::Pair taps = pair_argument(lowerer.integers(first + 1));
  const Dims stride = lowerer.integers(first + 2);
  const Window::Pair padding = pair_argument(lowerer.integers(first + 3));
  if (taps[0] * taps[1] > kMaxTaps ||
      pair_argument(lowerer.integers(first + 4)) != Window::Pair{1, 1} ||
      std::max(input.sizes[2], input.sizes[3]) > kMaxSide) {
    return std::nullopt;
  }
  return Window{.taps = taps,
                .stride = stride.empty() ? taps : pair_argument(stride),
                .origin = {-padding[0], -padding[1]}};
}

// One place along the height or the width.
struct Tap {
  Value position;
  Value offset;  // in the tensor that is read
};
using Taps = c10::SmallVector<Tap, kMaxTaps>;

View first_pixels(const View& images) { return images.first_along(2).first_along(3); }

// (self, ...) -> (output, indices)
bool max_pool(Lowerer& lowerer) {
  const std::optional<Window> window = find_window(lowerer, 0);
  if (!window) return false;
  const View input = lowerer.tensor(0);
  lowerer.begin(lowerer.result().sizes);
  const auto number = [&](int64_t value) { return lowerer.number(value, DType::Long); };
  // A tap in the padding moves to the edge, which is in the window too.
  const auto taps_along = [&](size_t axis) {
    const Value first = lowerer.index_along(2 + axis) * static_cast<double>(window->stride[axis]);
    const Value last = number(input.sizes[2 + axis] - 1);
    const Value stride = number(input.strides[2 + axis]);
    Taps taps;
    for (int64_t tap = 0; tap < window->taps[axis]; ++tap) {
      const Value position =
          clamp(first + static_cast<double>(window->origin[axis] + tap), 0, last);
      taps.push_back({position, position * stride});
    }
    return taps;
  };
  const Taps rows = taps_along(0);
  const Taps columns = taps_along(1);
  const Value width = number(input.sizes[3]);
  Value best;
  Value place;
  for (const Tap& row : rows) {
    const Value row_start = row.position * width;
    for (const Tap& column : columns) {
      const Value x = lowerer.gather(first_pixels(input), row.offset + column.offset);
      const Value here = row_start + column.position;
      const Value wins = best ? (x > best) | is_nan(x) : Value();
      best = wins ? select(wins, x, best) : x;
      place = wins ? select(wins, here, place) : here;
    }
  }
  lowerer.store(lowerer.result(0), best);
  lowerer.store(lowerer.result(1), place);
  return true;
}

// (grad, self, ..., indices). Each element asks the windows that it may lie in whether it won.
bool max_pool_backward(Lowerer& lowerer) {
  const std::optional<Window> window = find_window(lowerer, 1);
  if (!window) return false;
  const View grad = lowerer.tensor(0);
  const View indices = lowerer.tensor(7);
  const View result = lowerer.result();
  lowerer.begin(result.sizes);
  const auto number = [&](int64_t value) { return lowerer.number(value, DType::Long); };

  struct Candidate {
    Value exists;
    Value in_grad;
    Value in_indices;
  };
  const std::array positions{lowerer.index_along(2), lowerer.index_along(3)};
  const auto candidates_along = [&](size_t axis) {
    const Value padded =
        positions[axis].to(DType::Int).to(DType::Float) - static_cast<double>(window->origin[axis]);
    const Value last =
        (padded / static_cast<double>(window->stride[axis])).to(DType::Int).to(DType::Long);
    const Value count = number(grad.sizes[2 + axis]);
    const Value grad_stride = number(grad.strides[2 + axis]);
    const Value indices_stride = number(indices.strides[2 + axis]);
    c10::SmallVector<Candidate, kMaxTaps> candidates;
    for (int64_t back = divide_up(window->taps[axis], window->stride[axis]); back-- > 0;) {
      const Value wanted = last - static_cast<double>(back);
      const Value exists = (wanted >= 0) & (wanted < count);
      const Value position = select(exists, wanted, 0);
      candidates.push_back({exists, position * grad_stride, position * indices_stride});
    }
    return candidates;
  };
  const auto rows = candidates_along(0);
  const auto columns = candidates_along(1);
  const Value here = positions[0] * number(result.sizes[3]) + positions[1];
  Value total = lowerer.constant(0, math_dtype(result.dtype));
  for (const Candidate& row : rows) {
    for (const Candidate& column : columns) {
      const Value winner =
          lowerer.gather(first_pixels(indices), row.in_indices + column.in_indices);
      const Value share = lowerer.gather(first_pixels(grad), row.in_grad + column.in_grad);
      total = total + select(equal(winner, here) & (row.exists & column.exists), share, 0);
    }
  }
  lowerer.store(result, total);
  return true;
}

constexpr auto kOperators = std::to_array<Lowering>({
    {"max_pool2d_with_indices", max_pool},
    {"max_pool2d_with_indices_backward", max_pool_backward},
});

}  // namespace

std::span<const Lowering> pooling_operators() { return kOperators; }

}  // namespace kiln
