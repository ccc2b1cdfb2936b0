// Convolutions of images, as products of their patches. A sequence is an image of height 1.
// Transposed ones are ATen's, and so are those with narrow groups.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "operators/windows.h"

namespace kiln {
namespace {

// Eager makes sequences contiguous, unless they count as such already. Only with these strides is
// it sure not to take them, or the weight, for channels-last images.
bool are_plain_sequences(const at::Tensor& input, const at::Tensor& weight) {
  const auto is_row_major = [](const at::Tensor& tensor) {
    return tensor.strides() == IntArrayRef(row_major_strides(tensor.sizes()));
  };
  return is_real(input) && input.dim() == 3 && input.numel() > 0 && weight.dim() == 3 &&
         weight.numel() > 0 && is_row_major(weight) &&
         (is_row_major(input) || !input.is_contiguous());
}

std::optional<Dims> convolved_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  const at::Tensor& weight = call.tensor("weight");
  const int64_t groups = call.integer("groups");
  const bool are_images = is_image_batch(input) && is_image_batch(weight);
  if (!(are_images || are_plain_sequences(input, weight)) || weight.dtype() != input.dtype() ||
      call.flag("transposed") || groups < 1 || weight.size(0) % groups != 0 ||
      weight.size(1) * groups != input.size(1)) {
    return std::nullopt;
  }
  return slide(input, weight.size(0),
               {Dims(weight.sizes().slice(2)), call.integers("stride"), call.integers("padding"),
                call.integers("dilation")});
}

at::MemoryFormat convolved_format(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::ChannelsLast ? format : weight.suggest_memory_format();
}

bool convolution_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = convolved_sizes(call);
  const at::Tensor& input = call.tensor("input");
  return sizes && absent_or_matches(call.tensor("bias"), (*sizes)[1], input) &&
         call.vouch(input.scalar_type()) &&
         call.give(*sizes, input.scalar_type(), convolved_format(input, call.tensor("weight")));
}

bool convolution_backward_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = convolved_sizes(call);
  const at::Tensor& input = call.tensor("input");
  const at::Tensor& weight = call.tensor("weight");
  if (!sizes || !matches(call.tensor("grad_output"), *sizes, input)) return false;
  const DType dtype = input.scalar_type();
  call.vouch(dtype);
  for (const IntArrayRef grad : {input.sizes(), weight.sizes()}) {
    call.wants_next("output_mask") ? call.give(grad, dtype, convolved_format(input, weight))
                                   : call.give_undefined();
  }
  return call.wants_next("output_mask") ? call.give(weight.size(0), dtype) : call.give_undefined();
}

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

std::optional<Convolution> find_convolution(const Lowerer& lowerer, const View& output) {
  if (!lowerer.is_vouched()) return std::nullopt;
  const View input = as_images(lowerer.tensor("input"));
  const View filter = as_images(lowerer.tensor("weight"));
  const int64_t groups = lowerer.integer("groups");
  const bool is_depthwise = groups > 1 && groups == input.sizes[1] && groups == filter.sizes[0];
  const Quantity filters = filter.sizes[0] / (is_depthwise ? 1 : groups);
  const bool is_narrow =
      groups > 1 && std::min(filters, filter.sizes[1]) < lowerer.traits().min_group_width;
  if (!suits_routine(input) || (is_narrow && !is_depthwise)) return std::nullopt;
  const auto pair = [&](ArgName arg, int64_t of_sequence) {
    const Window::Pair given = pair_argument(lowerer.integers(arg));
    return lowerer.tensor("input").rank() == 3 ? Window::Pair{of_sequence, given[1]} : given;
  };
  const Window::Pair padding = pair("padding", 0);
  return Convolution{input,
                     filter.split(0, filters),
                     {output.sizes[2], output.sizes[3]},
                     {.taps = {filter.sizes[2].fixed(), filter.sizes[3].fixed()},
                      .stride = pair("stride", 1),
                      .origin = {-padding[0], -padding[1]},
                      .dilation = pair("dilation", 1)},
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

bool lower_convolution(Lowerer& lowerer) {
  const View result = as_images(lowerer.result());
  const std::optional<Convolution> call = find_convolution(lowerer, result);
  if (call) store_convolved(lowerer, *call, result, lowerer.tensor("bias"));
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

bool lower_convolution_backward(Lowerer& lowerer) {
  const View grad = as_images(lowerer.tensor("grad_output"));
  const std::optional<Convolution> call = find_convolution(lowerer, grad);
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

constexpr auto kConvolutions = std::to_array<Entry>({
    {"convolution",
     convolution_rule,
     lower_convolution,
     RecordWhole,
     Role::Convolution,
     {"weight"}},
    {"convolution_backward",
     convolution_backward_rule,
     lower_convolution_backward,
     RecordWhole,
     Role::Convolution,
     {"weight"}},
    {.name = "_convolution", .effects = RecordWhole},
});

}  // namespace

std::span<const Entry> convolution_operators() { return kConvolutions; }

}  // namespace kiln
