// Convolutions of images, as products of their patches. A sequence is an image of height 1.
// Transposed ones are ATen's, and so are those with narrow groups.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

// From [batch, channels, height, width] to the order of a convolution's rows and columns.
View channels_inside(const View& images) { return images.transposed(1, 2).transposed(2, 3); }

View as_images(const View& view) { return view.rank() == 3 ? view.unsqueezed(dim_bit(2)) : view; }

// A depthwise one counts as one group, with a routine of its own.
struct Convolution {
  View input;
  View filter;  // [group, filter, channel, taps...]
  std::array<Quantity, 2> positions;
  Window window;
  bool is_depthwise;

  int64_t groups() const { return filter.sizes[0].fixed(); }
};

// From `first`: (input, weight, _, stride, padding, dilation, transposed, output_padding, groups)
std::optional<Convolution> find_convolution(const Lowerer& lowerer, int first, const View& output) {
  // The shape rule vouches for a call by setting the dtype.
  if (lowerer.node().promoted == DType::Undefined) return std::nullopt;
  const View input = as_images(lowerer.tensor(first));
  const View filter = as_images(lowerer.tensor(first + 1));
  const int64_t groups = lowerer.integer(first + 8);
  const bool is_depthwise = groups > 1 && groups == input.sizes[1] && groups == filter.sizes[0];
  const Quantity filters = filter.sizes[0] / (is_depthwise ? 1 : groups);
  const bool is_narrow =
      groups > 1 && std::min(filters, filter.sizes[1]) < lowerer.traits().min_group_width;
  if (!suits_routine(input) || (is_narrow && !is_depthwise)) return std::nullopt;
  const auto pair = [&](int arg, int64_t of_sequence) {
    const Window::Pair given = pair_argument(lowerer.integers(first + arg));
    return lowerer.tensor(first).rank() == 3 ? Window::Pair{of_sequence, given[1]} : given;
  };
  const Window::Pair padding = pair(4, 0);
  return Convolution{input,
                     filter.split(0, filters),
                     {output.sizes[2], output.sizes[3]},
                     {.taps = {filter.sizes[2].fixed(), filter.sizes[3].fixed()},
                      .stride = pair(3, 1),
                      .origin = {-padding[0], -padding[1]},
                      .dilation = pair(5, 1)},
                     is_depthwise};
}

void store_convolved(Lowerer& lowerer, const Convolution& call, const View& result,
                     const View& bias) {
  const Quantity filters = call.filter.sizes[1];
  View filter = call.filter;
  for (size_t dim = 0; dim + 1 < filter.rank(); ++dim) filter = filter.transposed(dim, dim + 1);
  const View ordered =
      channels_inside(result).split(3, filters).transposed(2, 3).transposed(1, 2).transposed(0, 1);
  const Value sum = lowerer.begin_product(
      ordered.sizes,
      {.kind = call.is_depthwise ? Routine::Kind::Depthwise : Routine::Kind::Convolution,
       .dtype = result.dtype,
       .arrays = {lowerer.array(call.input), lowerer.array(filter)},
       .columns = filters,
       .positions = call.positions,
       .window = call.window,
       .groups = call.groups()});
  const DimMask rows = dim_bit(1) | dim_bit(2) | dim_bit(3);
  lowerer.store(ordered, bias ? sum + lowerer.load(bias.split(0, filters).unsqueezed(rows)) : sum);
}

// (input, weight, bias?, ...)
bool convolution(Lowerer& lowerer) {
  const View result = as_images(lowerer.result());
  const std::optional<Convolution> call = find_convolution(lowerer, 0, result);
  if (call) store_convolved(lowerer, *call, result, lowerer.tensor(2));
  return call.has_value();
}

// The input's positions that are `phase` past a multiple of the stride all meet the same taps,
// which they see backwards.
void store_input_gradient(Lowerer& lowerer, const Convolution& call, const View& grad,
                          Window::Pair phase) {
  const Window& forward = call.window;
  View result = as_images(lowerer.result(0));
  View filter = call.is_depthwise ? call.filter : call.filter.transposed(1, 2);
  Window window;
  for (size_t axis = 0; axis < 2; ++axis) {
    const int64_t stride = forward.stride[axis];
    const int64_t padded = phase[axis] - forward.origin[axis];
    result = result.sliced(2 + axis, phase[axis], stride);
    filter = filter.sliced(3 + axis, padded % stride, stride);
    window.taps[axis] = filter.sizes[3 + axis].fixed();
    window.stride[axis] = 1;
    window.origin[axis] = padded / stride;
    window.dilation[axis] = -forward.dilation[axis];
  }
  if (element_count(result.sizes) == 0) return;
  if (element_count(filter.sizes) == 0) {
    lowerer.begin(result.sizes);
    lowerer.store(result, lowerer.constant(0, DType::Float));
  } else {
    store_convolved(lowerer,
                    {grad, filter, {result.sizes[2], result.sizes[3]}, window, call.is_depthwise},
                    result, {});
  }
}

void store_filter_gradient(Lowerer& lowerer, const Convolution& call, const View& grad) {
  const View result = as_images(lowerer.result(1));
  RoutineDraft routine{.dtype = result.dtype,
                       .arrays = {lowerer.array(call.input), lowerer.array(grad)},
                       .positions = call.positions,
                       .window = call.window,
                       .groups = call.groups()};
  View ordered;
  if (call.is_depthwise) {
    routine.kind = Routine::Kind::DepthwiseGradient;
    routine.columns = result.sizes[0];
    ordered = channels_inside(result.transposed(0, 1));
  } else {
    const int64_t channels = result.sizes[1].fixed();
    const int64_t run = lowerer.traits().channel_run;
    const bool has_runs = channels % run == 0 && call.window.taps != Window::Pair{1, 1};
    routine.kind = Routine::Kind::FilterGradient;
    routine.columns = element_count(result.sizes) / result.sizes[0];
    routine.channel_run = has_runs ? run : channels;
    ordered = result.split(1, routine.channel_run).transposed(2, 3).transposed(3, 4);
  }
  lowerer.store(ordered, lowerer.begin_product(ordered.sizes, std::move(routine)));
}

// (grad, input, weight, ..., mask) -> (input, weight, bias)
bool convolution_backward(Lowerer& lowerer) {
  const View grad = as_images(lowerer.tensor(0));
  const std::optional<Convolution> call = find_convolution(lowerer, 1, grad);
  if (!call) return false;
  const Window& window = call->window;
  const auto has_phases = [&](size_t axis) {
    return window.stride[axis] == 1 ||
           (window.stride[axis] <= lowerer.traits().max_gradient_stride &&
            window.dilation[axis] == 1);
  };
  if (lowerer.result(0) && !(has_phases(0) && has_phases(1))) return false;

  // The parameters go first, which leaves the input's gradient open to fuse with what follows.
  if (const View bias = lowerer.result(2)) {
    lowerer.begin(grad.sizes, ~dim_bit(1));
    lowerer.store(bias.unsqueezed(dim_bit(1) | dim_bit(2)), lowerer.sum(lowerer.load(grad)));
  }
  if (lowerer.result(1)) store_filter_gradient(lowerer, *call, grad);
  if (!lowerer.result(0)) return true;
  for (int64_t down = 0; down < window.stride[0]; ++down) {
    for (int64_t across = 0; across < window.stride[1]; ++across) {
      store_input_gradient(lowerer, *call, grad, {down, across});
    }
  }
  return true;
}

constexpr auto kConvolutions = std::to_array<Lowering>({
    {"convolution", convolution},
    {"convolution_backward", convolution_backward},
});

}  // namespace

std::span<const Lowering> convolution_operators() { return kConvolutions; }

}  // namespace kiln
