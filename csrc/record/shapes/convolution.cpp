// Convolution of images and sequences, and pooling of images.
#include <array>
#include <optional>

#include "record/shapes/shapes.h"

namespace kiln {
namespace {

// Each has a number for each axis, or one for all.
struct Sliding {
  Dims size;
  Dims stride;
  Dims padding;
  Dims dilation;
  bool rounds_up = false;
};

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
        window.padding[axis] < 0 || room < 0) {
      return std::nullopt;
    }
    int64_t last = window.rounds_up ? divide_up(room, stride) : room / stride;
    // It must not start beyond the input.
    if (window.rounds_up && last * stride >= end) --last;
    sizes.push_back(last + 1);
  }
  return sizes;
}

bool is_image_batch(const at::Tensor& tensor) {
  return is_real(tensor) && tensor.dim() == 4 && tensor.numel() > 0;
}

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

// From `first`: (input, weight, _, stride, padding, dilation, transposed, output_padding, groups)
std::optional<Dims> convolved_sizes(const ShapeCall& call, size_t first) {
  const at::Tensor& input = call.tensor(first);
  const at::Tensor& weight = call.tensor(first + 1);
  const int64_t groups = call.integer(first + 8);
  const bool are_images = is_image_batch(input) && is_image_batch(weight);
  if (!(are_images || are_plain_sequences(input, weight)) || weight.dtype() != input.dtype() ||
      call.flag(first + 6) || groups < 1 || weight.size(0) % groups != 0 ||
      weight.size(1) * groups != input.size(1)) {
    return std::nullopt;
  }
  return slide(input, weight.size(0),
               {Dims(weight.sizes().slice(2)), call.integers(first + 3), call.integers(first + 4),
                call.integers(first + 5)});
}

at::MemoryFormat convolved_format(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::ChannelsLast ? format : weight.suggest_memory_format();
}

bool convolution(ShapeCall& call) {
  const std::optional<Dims> sizes = convolved_sizes(call, 0);
  const at::Tensor& input = call.tensor(0);
  return sizes && absent_or_matches(call.tensor(2), (*sizes)[1], input) &&
         call.vouch(input.scalar_type()) &&
         call.give(*sizes, input.scalar_type(), convolved_format(input, call.tensor(1)));
}

// (grad, ..., mask) -> (input, weight, bias)
bool convolution_backward(ShapeCall& call) {
  const std::optional<Dims> sizes = convolved_sizes(call, 1);
  const at::Tensor& input = call.tensor(1);
  const at::Tensor& weight = call.tensor(2);
  if (!sizes || !matches(call.tensor(0), *sizes, input)) return false;
  const DType dtype = input.scalar_type();
  call.vouch(dtype);
  for (const IntArrayRef grad : {input.sizes(), weight.sizes()}) {
    call.wants_next(10) ? call.give(grad, dtype, convolved_format(input, weight))
                        : call.give_undefined();
  }
  return call.wants_next(10) ? call.give(weight.size(0), dtype) : call.give_undefined();
}

// From `first`: (self, kernel_size, stride, padding, ...), and then (dilation, ceil_mode) for the
// maximum, and (ceil_mode, count_include_pad, divisor_override?) for the average.
std::optional<Dims> pooled_sizes(const ShapeCall& call, size_t first, bool averages) {
  const at::Tensor& input = call.tensor(first);
  Sliding window{call.integers(first + 1), call.integers(first + 2), call.integers(first + 3),
                 averages ? Dims{1} : call.integers(first + 4),
                 call.flag(first + (averages ? 4 : 5))};
  if (averages && !call.args[first + 6].isNone() && call.integer(first + 6) == 0)
    return std::nullopt;
  if (window.stride.empty()) window.stride = window.size;
  if (!is_image_batch(input) || window.size.empty() || window.padding.empty() ||
      window.padding.front() > window.size.front() / 2 ||
      window.padding.back() > window.size.back() / 2) {
    return std::nullopt;
  }
  return slide(input, input.size(1), window);
}

bool max_pool(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call, 0, /*averages=*/false);
  const at::Tensor& input = call.tensor(0);
  return sizes && call.vouch(input.scalar_type()) &&
         call.give(*sizes, input.scalar_type(), input.suggest_memory_format()) &&
         call.give(*sizes, DType::Long, input.suggest_memory_format());
}

// (grad, ..., indices)
bool max_pool_backward(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call, 1, /*averages=*/false);
  const at::Tensor& input = call.tensor(1);
  return sizes && matches(call.tensor(0), *sizes, input) &&
         call.tensor(7).sizes() == IntArrayRef(*sizes) &&
         call.tensor(7).scalar_type() == DType::Long && call.vouch(input.scalar_type()) &&
         call.give(input.sizes(), input.scalar_type(), input.suggest_memory_format());
}

bool average_pool(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call, 0, /*averages=*/true);
  const at::Tensor& input = call.tensor(0);
  return sizes && call.vouch(input.scalar_type()) &&
         call.give(*sizes, input.scalar_type(), input.suggest_memory_format());
}

// (grad, ...)
bool average_pool_backward(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call, 1, /*averages=*/true);
  const at::Tensor& input = call.tensor(1);
  return sizes && matches(call.tensor(0), *sizes, input) && call.vouch(input.scalar_type()) &&
         call.give(input.sizes(), input.scalar_type(), input.suggest_memory_format());
}

constexpr auto kConvolutionRules = std::to_array<NamedRule>({
    {"avg_pool2d", average_pool},
    {"avg_pool2d_backward", average_pool_backward},
    {"convolution", convolution},
    {"convolution_backward", convolution_backward},
    {"max_pool2d_with_indices", max_pool},
    {"max_pool2d_with_indices_backward", max_pool_backward},
});

}  // namespace

std::span<const NamedRule> convolution_rules() { return kConvolutionRules; }

}  // namespace kiln
