// Convolutions of images, as matmuls of their patches. A sequence is an image of height 1.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "operators/phases.h"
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

std::optional<Dims> transposed_sizes(const at::Tensor& input, int64_t channels, Sliding window,
                                     Dims extra) {
  const size_t axes = input.sizes().size() - 2;
  if (!window.fill_axes(axes) || !fill_axes(extra, axes)) return std::nullopt;
  Dims sizes{input.size(0), channels};
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t size = (input.sizes()[2 + axis] - 1) * window.stride[axis] + window.reach(axis) -
                         2 * window.padding[axis] + extra[axis];
    if (size < 1 || extra[axis] < 0 ||
        extra[axis] >= std::max(window.stride[axis], window.dilation[axis]))
      return std::nullopt;
    sizes.push_back(size);
  }
  return sizes;
}

std::optional<Dims> convolved_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  const at::Tensor& weight = call.tensor("weight");
  const int64_t groups = call.integer("groups");
  const bool are_images = is_image_batch(input) && is_image_batch(weight);
  if (!(are_images || are_plain_sequences(input, weight)) || weight.dtype() != input.dtype() ||
      groups < 1 || weight.size(0) % groups != 0) {
    return std::nullopt;
  }
  const Sliding window{Dims(weight.sizes().slice(2)), call.integers("stride"),
                       call.integers("padding"), call.integers("dilation")};
  const int64_t all_groups = weight.size(1) * groups;
  if (!call.flag("transposed"))
    return input.size(1) == all_groups ? slide(input, weight.size(0), window) : std::nullopt;
  if (input.size(1) != weight.size(0)) return std::nullopt;
  return transposed_sizes(input, all_groups, window, call.integers("output_padding"));
}

at::MemoryFormat convolved_format(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::ChannelsLast ? format : weight.suggest_memory_format();
}

bool convolution_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = convolved_sizes(call);
  const at::Tensor& input = call.tensor("input");
  return sizes && absent_or_matches(call.tensor("bias"), (*sizes)[1], input) &&
         call.mark_validated(input.scalar_type()) &&
         call.give(*sizes, input.scalar_type(), convolved_format(input, call.tensor("weight")));
}

bool convolution_backward_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = convolved_sizes(call);
  const at::Tensor& input = call.tensor("input");
  const at::Tensor& weight = call.tensor("weight");
  if (!sizes || !matches(call.tensor("grad_output"), *sizes, input)) return false;
  const DType dtype = input.scalar_type();
  call.mark_validated(dtype);
  for (const IntArrayRef grad : {input.sizes(), weight.sizes()}) {
    call.wants_next("output_mask") ? call.give(grad, dtype, convolved_format(input, weight))
                                   : call.give_undefined();
  }
  return call.wants_next("output_mask") ? call.give((*sizes)[1], dtype) : call.give_undefined();
}

View permuted(const View& view, std::initializer_list<size_t> dims) {
  View result = view;
  size_t at = 0;
  for (const size_t dim : dims) {
    result.sizes[at] = view.sizes[dim];
    result.strides[at++] = view.strides[dim];
  }
  return result;
}

View as_images(const View& view) { return view.rank() == 3 ? view.unsqueezed(dim_bit(2)) : view; }

// Every `step`th element along `dim` from `first` on. A new last dimension has `count` neighbours.
View with_phases(const View& view, size_t dim, int64_t first, int64_t step, int64_t count) {
  View result = view.sliced(dim, first, step);
  result.sizes.push_back(count);
  result.strides.push_back(view.strides[dim]);
  return result;
}

// A plain convolution. A transposed one is the gradient of its input.
struct Convolution {
  // Convolution, Narrow or Depthwise. The last counts as one group.
  Handwritten::Kind kind;
  View filter;  // [group, filter, channel, taps...]
  Window window;

  int64_t groups() const { return filter.sizes[0].fixed(); }
};

std::optional<Convolution> find_convolution(const Lowerer& lowerer) {
  const View input = lowerer.tensor("input");
  if (!lowerer.is_validated() || !suits_handwritten(input)) return std::nullopt;
  const View filter = as_images(lowerer.tensor("weight"));
  const int64_t groups = lowerer.integer("groups");
  Handwritten::Kind kind = Handwritten::Kind::Convolution;
  Quantity filters = filter.sizes[0] / groups;
  if (groups > 1 && filters == 1 && filter.sizes[1] == 1) {
    kind = Handwritten::Kind::Depthwise;
    filters = filter.sizes[0];
  } else if (groups > 1 &&
             std::min(filters, filter.sizes[1]) <= lowerer.traits().max_narrow_width) {
    kind = Handwritten::Kind::Narrow;
  }
  const auto pair = [&](ArgName arg, int64_t of_sequence) {
    const Window::Pair given = pair_argument(lowerer.integers(arg));
    return input.rank() == 3 ? Window::Pair{of_sequence, given[1]} : given;
  };
  const Window::Pair padding = pair("padding", 0);
  return Convolution{kind,
                     filter.split(0, filters),
                     {.taps = {filter.sizes[2].fixed(), filter.sizes[3].fixed()},
                      .stride = pair("stride", 1),
                      .origin = {-padding[0], -padding[1]},
                      .dilation = pair("dilation", 1)}};
}

// The result and the call's filter each end in two dimensions of phases.
void store_phases(Lowerer& lowerer, const Convolution& call, const View& image, const View& result,
                  const View& bias) {
  const Quantity filters = call.filter.sizes[1];
  const bool is_narrow = call.kind == Handwritten::Kind::Narrow;
  // Of [batch, channels, positions..., phases...]
  const auto ordered = [&](const View& view) {
    const View grouped = view.split(1, filters);
    return is_narrow ? permuted(grouped, {0, 3, 4, 5, 6, 1, 2})
                     : permuted(grouped, {1, 0, 3, 4, 5, 6, 2});
  };
  const View target = ordered(result);
  Value value;
  if (element_count(call.filter.sizes) == 0) {
    lowerer.begin(target.sizes);
    value = lowerer.constant(0, DType::Float);
  } else {
    value = lowerer.begin_matmul(
        target.sizes,
        {.kind = call.kind,
         .dtype = result.dtype,
         .arrays = {lowerer.array(image),
                    lowerer.array(permuted(call.filter, {1, 2, 3, 4, 0, 5, 6}))},
         .columns = is_narrow ? result.sizes[1] : filters * result.sizes[4] * result.sizes[5],
         .positions = {result.sizes[2], result.sizes[3]},
         .window = call.window,
         .groups = call.groups()});
  }
  if (bias) value = value + lowerer.load(ordered(bias.unsqueezed(first_dims(6) & ~dim_bit(1))));
  lowerer.store(target, value);
}

void store_convolved(Lowerer& lowerer, Convolution call, const View& image, const View& result,
                     const View& bias) {
  call.filter = call.filter.unsqueezed(dim_bit(5) | dim_bit(6));
  store_phases(lowerer, call, image, result.unsqueezed(dim_bit(4) | dim_bit(5)), bias);
}

// Phases that see the same pixels are columns of one matmul. Returns false if the rest are too
// many.
bool store_transposed(Lowerer& lowerer, const Convolution& call, const View& image,
                      const View& result, const View& bias) {
  const bool joins = call.kind == Handwritten::Kind::Convolution;
  const std::vector<Phases> downs = find_phases(call.window, 0, result.sizes[2], joins);
  const std::vector<Phases> acrosses = find_phases(call.window, 1, result.sizes[3], joins);
  if (std::ssize(downs) * std::ssize(acrosses) > lowerer.traits().max_phase_launches) return false;
  const View filter =
      call.kind == Handwritten::Kind::Depthwise ? call.filter : call.filter.transposed(1, 2);
  for (const Phases& down : downs) {
    for (const Phases& across : acrosses) {
      Convolution part{call.kind, filter, {.stride = {1, 1}}};
      View target = result;
      for (size_t axis = 0; axis < 2; ++axis) {
        const Phases& run = axis == 0 ? down : across;
        target = with_phases(target, 2 + axis, run.first, call.window.stride[axis], run.count);
        part.filter = with_phases(part.filter, 3 + axis, run.first_tap, run.tap_step, run.count);
        part.filter.sizes[3 + axis] = part.window.taps[axis] = run.taps;
        part.window.origin[axis] = run.origin;
        part.window.dilation[axis] = run.dilation;
      }
      store_phases(lowerer, part, image, target, bias);
    }
  }
  return true;
}

// Stores the convolution, or its transpose.
bool store_either(Lowerer& lowerer, const Convolution& call, bool is_transposed, const View& image,
                  const View& bias) {
  const View result = as_images(lowerer.result(0));
  if (is_transposed) return store_transposed(lowerer, call, image, result, bias);
  store_convolved(lowerer, call, image, result, bias);
  return true;
}

bool lower_convolution(Lowerer& lowerer) {
  const std::optional<Convolution> call = find_convolution(lowerer);
  return call && store_either(lowerer, *call, lowerer.flag("transposed"),
                              as_images(lowerer.tensor("input")), lowerer.tensor("bias"));
}

void store_filter_gradient(Lowerer& lowerer, const Convolution& call, const View& image,
                           const View& grad) {
  View result = as_images(lowerer.result(1));
  HandwrittenDraft handwritten{.dtype = result.dtype,
                               .arrays = {lowerer.array(image), lowerer.array(grad)},
                               .columns = element_count(result.sizes) / result.sizes[0],
                               .positions = {grad.sizes[2], grad.sizes[3]},
                               .window = call.window,
                               .groups = call.groups()};
  if (call.kind == Handwritten::Kind::Depthwise) {
    handwritten.kind = Handwritten::Kind::DepthwiseGradient;
    handwritten.columns = result.sizes[0];
    result = permuted(result, {1, 2, 3, 0});
  } else if (call.kind == Handwritten::Kind::Narrow) {
    handwritten.kind = Handwritten::Kind::NarrowGradient;
  } else {
    const int64_t channels = result.sizes[1].fixed();
    const int64_t run = lowerer.traits().channel_run;
    const bool has_runs = channels % run == 0 && call.window.taps != Window::Pair{1, 1};
    handwritten.kind = Handwritten::Kind::FilterGradient;
    handwritten.channel_run = has_runs ? run : channels;
    result = permuted(result.split(1, handwritten.channel_run), {0, 1, 3, 4, 2});
  }
  lowerer.store(result, lowerer.begin_matmul(result.sizes, std::move(handwritten)));
}

bool lower_convolution_backward(Lowerer& lowerer) {
  const std::optional<Convolution> call = find_convolution(lowerer);
  if (!call) return false;
  const View grad = as_images(lowerer.tensor("grad_output"));
  const View input = as_images(lowerer.tensor("input"));
  const bool is_transposed = lowerer.flag("transposed");

  // The parameters go first, which leaves the input's gradient open to fuse with what follows.
  if (const View bias = lowerer.result(2)) {
    lowerer.begin(grad.sizes, ~dim_bit(1));
    lowerer.store(bias.unsqueezed(dim_bit(1) | dim_bit(2)), lowerer.sum(lowerer.load(grad)));
  }
  if (lowerer.result(1))
    store_filter_gradient(lowerer, *call, is_transposed ? grad : input,
                          is_transposed ? input : grad);
  return !lowerer.result(0) || store_either(lowerer, *call, !is_transposed, grad, {});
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
