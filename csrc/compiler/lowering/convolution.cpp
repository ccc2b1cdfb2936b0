// Convolutions of images, as products of their patches. Grouped and transposed ones are ATen's.
#include <array>
#include <optional>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

// The input's gradient takes a product for each position within a stride.
constexpr int64_t kMaxGradientStride = 4;
// The filter's gradient comes in runs of this many channels, so that a block of it is compact.
constexpr int64_t kChannelRun = 32;

// From [batch, channels, height, width] to the order of a convolution's rows and columns.
View channels_inside(const View& images) { return images.transposed(1, 2).transposed(2, 3); }

// From `first`: (input, weight, _, stride, padding, dilation, transposed, output_padding, groups)
std::optional<Window> find_window(const Lowerer& lowerer, int first, const View& output) {
  const View input = lowerer.tensor(first);
  const View filter = lowerer.tensor(first + 1);
  // The shape rule vouches for a call by setting the dtype.
  if (lowerer.node().promoted != DType::Float || lowerer.integer(first + 8) != 1 ||
      !suits_routine(input))
    return std::nullopt;
  const Window::Pair padding = pair_argument(lowerer.integers(first + 4));
  return Window{.positions = {output.sizes[2], output.sizes[3]},
                .taps = {filter.sizes[2], filter.sizes[3]},
                .stride = pair_argument(lowerer.integers(first + 3)),
                .origin = {-padding[0], -padding[1]},
                .dilation = pair_argument(lowerer.integers(first + 5))};
}

Value convolve(Lowerer& lowerer, const View& image, const View& filter, const Window& window) {
  return lowerer.begin_product(
      {image.sizes[0], window.positions[0], window.positions[1], filter.sizes[0]},
      {.kind = Routine::Kind::Convolution,
       .arrays = {lowerer.array(image), lowerer.array(filter)},
       .columns = filter.sizes[0],
       .window = window});
}

// (input, weight, bias?, ...)
bool convolution(Lowerer& lowerer) {
  const View result = lowerer.result();
  const std::optional<Window> window = find_window(lowerer, 0, result);
  if (!window) return false;
  const Value sum = convolve(lowerer, lowerer.tensor(0), lowerer.tensor(1), *window);
  const Value bias = lowerer.operand(2, DType::Float);
  lowerer.store(channels_inside(result), bias ? sum + bias : sum);
  return true;
}

// The input's positions that are `phase` past a multiple of the stride all meet the same taps,
// which they see backwards.
void store_input_gradient(Lowerer& lowerer, const Window& forward, Window::Pair phase) {
  View result = lowerer.result(0);
  View filter = lowerer.tensor(2).transposed(0, 1);
  Window window;
  for (size_t axis = 0; axis < 2; ++axis) {
    const int64_t stride = forward.stride[axis];
    const int64_t padded = phase[axis] - forward.origin[axis];
    result = result.sliced(2 + axis, phase[axis], stride);
    filter = filter.sliced(2 + axis, padded % stride, stride);
    window.positions[axis] = result.sizes[2 + axis];
    window.taps[axis] = filter.sizes[2 + axis];
    window.stride[axis] = 1;
    window.origin[axis] = padded / stride;
    window.dilation[axis] = -forward.dilation[axis];
  }
  if (element_count(result.sizes) == 0) return;
  if (element_count(filter.sizes) == 0) {
    lowerer.begin(result.sizes);
    lowerer.store(result, lowerer.constant(0, DType::Float));
  } else {
    lowerer.store(channels_inside(result), convolve(lowerer, lowerer.tensor(0), filter, window));
  }
}

void store_filter_gradient(Lowerer& lowerer, const Window& window) {
  const View result = lowerer.result(1);
  const int64_t channels = result.sizes[1];
  const bool has_runs = channels % kChannelRun == 0 && window.taps != Window::Pair{1, 1};
  const int64_t run = has_runs ? kChannelRun : channels;
  const View ordered = result.split(1, run).transposed(2, 3).transposed(3, 4);
  lowerer.store(ordered,
                lowerer.begin_product(
                    ordered.sizes,
                    {.kind = Routine::Kind::FilterGradient,
                     .arrays = {lowerer.array(lowerer.tensor(1)), lowerer.array(lowerer.tensor(0))},
                     .columns = element_count(result.sizes) / result.sizes[0],
                     .window = window,
                     .channel_run = run}));
}

// (grad, input, weight, ..., mask) -> (input, weight, bias)
bool convolution_backward(Lowerer& lowerer) {
  const View grad = lowerer.tensor(0);
  const std::optional<Window> window = find_window(lowerer, 1, grad);
  if (!window) return false;
  const auto has_phases = [&](size_t axis) {
    return window->stride[axis] == 1 ||
           (window->stride[axis] <= kMaxGradientStride && window->dilation[axis] == 1);
  };
  if (lowerer.result(0) && !(has_phases(0) && has_phases(1))) return false;

  // The parameters go first, which leaves the input's gradient open to fuse with what follows.
  if (const View bias = lowerer.result(2)) {
    lowerer.begin(grad.sizes, ~dim_bit(1));
    lowerer.store(bias.unsqueezed(dim_bit(1) | dim_bit(2)), lowerer.sum(lowerer.load(grad)));
  }
  if (lowerer.result(1)) store_filter_gradient(lowerer, *window);
  if (!lowerer.result(0)) return true;
  for (int64_t down = 0; down < window->stride[0]; ++down) {
    for (int64_t across = 0; across < window->stride[1]; ++across) {
      store_input_gradient(lowerer, *window, {down, across});
    }
  }
  return true;
}

constexpr auto kOperators = std::to_array<Lowering>({
    {"convolution", convolution},
    {"convolution_backward", convolution_backward},
});

}  // namespace

std::span<const Lowering> convolution_operators() { return kOperators; }

}  // namespace kiln
