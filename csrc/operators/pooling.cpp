// Pooling of images. With the channels innermost, small windows are unrolled in a generated kernel,
// which fuses. A hand-written kernel takes the others.
#include <algorithm>
#include <array>
#include <optional>

#include "operators/resampling.h"

namespace kiln {
namespace {

std::optional<Dims> adaptive_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const at::Tensor& pooled = call.has("grad_output") ? call.tensor("grad_output") : input;
  if (!is_image_batch(input) || !is_image_batch(pooled)) return std::nullopt;
  Dims sizes{input.size(0), input.size(1)};
  sizes.append(call.has("output_size") ? call.integers("output_size")
                                       : Dims(pooled.sizes().slice(2)));
  return sizes.size() == 4 && std::ranges::min(sizes) > 0 ? std::optional(sizes) : std::nullopt;
}

std::optional<Dims> pooled_sizes(const ShapeCall& call) {
  if (!call.has("kernel_size")) return adaptive_sizes(call);
  const bool averages = call.has("divisor_override");
  const at::Tensor& input = call.tensor("self");
  Sliding window{call.integers("kernel_size"), call.integers("stride"), call.integers("padding"),
                 averages ? Dims{1} : call.integers("dilation"), call.flag("ceil_mode")};
  if (averages && !call.value("divisor_override").isNone() && call.integer("divisor_override") == 0)
    return std::nullopt;
  if (window.stride.empty()) window.stride = window.size;
  if (!is_image_batch(input) || window.size.empty() || window.padding.empty() ||
      window.padding.front() > window.size.front() / 2 ||
      window.padding.back() > window.size.back() / 2) {
    return std::nullopt;
  }
  std::optional<Dims> sizes = slide(input, input.size(1), window);
  // The taps of a window might otherwise all miss the image.
  if (sizes && (window.dilation.front() > input.size(2) || window.dilation.back() > input.size(3)))
    return std::nullopt;
  return sizes;
}

template <bool kIsMax>
bool pool_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call);
  const at::Tensor& input = call.tensor("self");
  return sizes && call.give(*sizes, input.scalar_type(), input.suggest_memory_format()) &&
         (!kIsMax || call.give(*sizes, DType::Long, input.suggest_memory_format())) &&
         validate_resampling(call, input);
}

bool pool_backward_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call);
  const at::Tensor& input = call.tensor("self");
  if (!sizes || !matches(call.tensor("grad_output"), *sizes, input)) return false;
  if (call.has("indices") && (call.tensor("indices").sizes() != IntArrayRef(*sizes) ||
                              call.tensor("indices").scalar_type() != DType::Long)) {
    return false;
  }
  return call.give(input.sizes(), input.scalar_type(), input.suggest_memory_format()) &&
         validate_resampling(call, call.tensor("grad_output"));
}

Window find_window(const Lowerer& lowerer) {
  if (!lowerer.has("kernel_size")) return {.dilation = {1, 1}};
  const Window::Pair taps = pair_argument(lowerer.integers("kernel_size"));
  const Dims stride = lowerer.integers("stride");
  const Window::Pair padding = pair_argument(lowerer.integers("padding"));
  return {
      .taps = taps,
      .stride = stride.empty() ? taps : pair_argument(stride),
      .origin = {-padding[0], -padding[1]},
      .dilation = pair_argument(lowerer.has("dilation") ? lowerer.integers("dilation") : Dims{1})};
}

// A place along the height or the width. One that is out of bounds gets an in-bounds position.
struct Place {
  Value exists;
  Value position;
};
using Places = c10::SmallVector<Place, 9>;

// The heights or widths of the input that a position of the result sees. A tap in the padding moves
// to the edge, which is in the window too.
Places taps_along(Lowerer& lowerer, const Window& window, size_t axis, const View& input) {
  const Value first = lowerer.index_along(2 + axis) * static_cast<double>(window.stride[axis]);
  const Value last = lowerer.number(input.sizes[2 + axis] - 1, DType::Long);
  Places taps;
  for (int64_t tap = 0; tap < window.taps[axis]; ++tap) {
    const Value wanted = first + static_cast<double>(window.origin[axis] + tap);
    const Value position = clamp(wanted, 0, last);
    taps.push_back({equal(position, wanted), position});
  }
  return taps;
}

// The reverse: the heights or widths of the result that see a position of the input.
Places windows_along(Lowerer& lowerer, const Window& window, size_t axis, const View& output) {
  const auto stride = static_cast<double>(window.stride[axis]);
  const Value padded = lowerer.index_along(2 + axis) - static_cast<double>(window.origin[axis]);
  const Value last =
      (padded.to(DType::Int).to(DType::Float) / stride).to(DType::Int).to(DType::Long);
  const Value count = lowerer.number(output.sizes[2 + axis], DType::Long);
  Places windows;
  for (int64_t back = divide_up(window.taps[axis], window.stride[axis]); back-- > 0;) {
    const Value wanted = last - static_cast<double>(back);
    const Value reaches = padded - wanted * stride < static_cast<double>(window.taps[axis]);
    const Value exists = (wanted >= 0) & (wanted < count) & reaches;
    windows.push_back({exists, select(exists, wanted, 0)});
  }
  return windows;
}

void unroll_max_pool(Lowerer& lowerer, const Window& window) {
  const View input = lowerer.tensor("self");
  lowerer.begin(lowerer.result().sizes);
  const Places rows = taps_along(lowerer, window, 0, input);
  const Places columns = taps_along(lowerer, window, 1, input);
  const Pixels pixels(lowerer, input);
  const Value width = lowerer.number(input.sizes[3], DType::Long);
  Value best;
  Value place;
  for (const Place& row : rows) {
    for (const Place& column : columns) {
      const Value x = pixels.at(row.position, column.position);
      const Value here = row.position * width + column.position;
      const Value wins = best ? (x > best) | is_nan(x) : Value();
      best = wins ? select(wins, x, best) : x;
      place = wins ? select(wins, here, place) : here;
    }
  }
  lowerer.store(lowerer.result(0), best);
  lowerer.store(lowerer.result(1), place);
}

// Each input element checks whether it was the maximum of each window that covers it.
void unroll_max_pool_backward(Lowerer& lowerer, const Window& window) {
  const View grad = lowerer.tensor("grad_output");
  const View result = lowerer.result();
  lowerer.begin(result.sizes);
  const Places rows = windows_along(lowerer, window, 0, grad);
  const Places columns = windows_along(lowerer, window, 1, grad);
  const Pixels grads(lowerer, grad);
  const Pixels winners(lowerer, lowerer.tensor("indices"));
  const Value row_start = lowerer.index_along(2) * lowerer.number(result.sizes[3], DType::Long);
  const Value here = row_start + lowerer.index_along(3);
  Value total = lowerer.constant(0, math_dtype(result.dtype));
  for (const Place& row : rows) {
    for (const Place& column : columns) {
      const Value won = equal(winners.at(row.position, column.position), here);
      total = total + select(won & (row.exists & column.exists),
                             grads.at(row.position, column.position), 0);
    }
  }
  lowerer.store(result, total);
}

// What an average divides by.
class Divisor {
 public:
  Divisor(Lowerer& lowerer, const Window& window) : window_(window) {
    const View input = lowerer.tensor("self");
    dtype_ = math_dtype(input.dtype);
    if (!lowerer.is_none("divisor_override"))
      fixed_ = lowerer.number(lowerer.quantity("divisor_override"), dtype_);
    for (size_t axis = 0; axis < 2 && !fixed_; ++axis) {
      begins_[axis] = lowerer.flag("count_include_pad") ? window.origin[axis] : 0;
      ends_[axis] = lowerer.number(input.sizes[2 + axis] - begins_[axis], DType::Long);
    }
  }

  Value at(Value row, Value column) const {
    return fixed_ ? fixed_ : extent(0, row) * extent(1, column);
  }

 private:
  Value extent(size_t axis, Value position) const {
    const Value start = position * static_cast<double>(window_.stride[axis]) +
                        static_cast<double>(window_.origin[axis]);
    const Value end = minimum(start + static_cast<double>(window_.taps[axis]), ends_[axis]);
    return (end - maximum(start, static_cast<double>(begins_[axis]))).to(DType::Int).to(dtype_);
  }

  const Window& window_;
  DType dtype_;
  Value fixed_;
  Window::Pair begins_{};
  std::array<Value, 2> ends_;
};

void unroll_average_pool(Lowerer& lowerer, const Window& window) {
  const View input = lowerer.tensor("self");
  lowerer.begin(lowerer.result().sizes);
  const Places rows = taps_along(lowerer, window, 0, input);
  const Places columns = taps_along(lowerer, window, 1, input);
  const Pixels pixels(lowerer, input);
  Value total = lowerer.constant(0, math_dtype(input.dtype));
  for (const Place& row : rows) {
    for (const Place& column : columns)
      total =
          total + select(row.exists & column.exists, pixels.at(row.position, column.position), 0);
  }
  const Divisor divisor(lowerer, window);
  const Value row = lowerer.index_along(2);
  lowerer.store(lowerer.result(), total / divisor.at(row, lowerer.index_along(3)));
}

void unroll_average_pool_backward(Lowerer& lowerer, const Window& window) {
  const View grad = lowerer.tensor("grad_output");
  lowerer.begin(lowerer.result().sizes);
  const Places rows = windows_along(lowerer, window, 0, grad);
  const Places columns = windows_along(lowerer, window, 1, grad);
  const Pixels grads(lowerer, grad);
  const Divisor divisor(lowerer, window);
  Value total = lowerer.constant(0, math_dtype(grad.dtype));
  for (const Place& row : rows) {
    for (const Place& column : columns) {
      const Value whole = grads.at(row.position, column.position);
      const Value share = whole / divisor.at(row.position, column.position);
      total = total + select(row.exists & column.exists, share, 0);
    }
  }
  lowerer.store(lowerer.result(), total);
}

void pool_by_handwritten(Lowerer& lowerer, Handwritten::Kind kind, const Window& window) {
  HandwrittenDraft handwritten{.kind = kind, .window = window};
  if (!lowerer.has("kernel_size")) handwritten.sampling = Sampling::Adaptive;
  if (lowerer.has("count_include_pad") && lowerer.flag("count_include_pad"))
    handwritten.sampling = Sampling::PaddedWindow;
  View places;
  if (kind == Handwritten::Kind::Maxima) places = lowerer.result(1);
  if (kind == Handwritten::Kind::MaximaBackward) places = lowerer.tensor("indices");
  const View source = lowerer.tensor(lowerer.has("grad_output") ? "grad_output" : "self");
  lower_resampling(lowerer, std::move(handwritten), source, places, [&](size_t /*axis*/) {
    return lowerer.has("divisor_override") ? lowerer.operand("divisor_override", DType::Double)
                                           : Value();
  });
}

template <Handwritten::Kind kKind, void (*kUnroll)(Lowerer&, const Window&)>
bool lower_pooling(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  const Window window = find_window(lowerer);
  const bool is_small = lowerer.has("kernel_size") && window.dilation == Window::Pair{1, 1} &&
                        window.taps[0] * window.taps[1] <= lowerer.traits().max_pooling_taps;
  is_small&& has_channels_inside(lowerer.result()) ? kUnroll(lowerer, window)
                                                   : pool_by_handwritten(lowerer, kKind, window);
  return true;
}

constexpr auto kLowerAverage = lower_pooling<Handwritten::Kind::Resample, unroll_average_pool>;
constexpr auto kLowerAverageBackward =
    lower_pooling<Handwritten::Kind::ResampleBackward, unroll_average_pool_backward>;
constexpr auto kLowerMax = lower_pooling<Handwritten::Kind::Maxima, unroll_max_pool>;
constexpr auto kLowerMaxBackward =
    lower_pooling<Handwritten::Kind::MaximaBackward, unroll_max_pool_backward>;

constexpr auto kPoolings = std::to_array<Entry>({
    {"avg_pool2d", pool_rule<false>, kLowerAverage},
    {"avg_pool2d_backward", pool_backward_rule, kLowerAverageBackward},
    {"_adaptive_avg_pool2d", pool_rule<false>, kLowerAverage},
    {"_adaptive_avg_pool2d_backward", pool_backward_rule, kLowerAverageBackward},
    {"max_pool2d_with_indices", pool_rule<true>, kLowerMax},
    {"max_pool2d_with_indices_backward", pool_backward_rule, kLowerMaxBackward},
    {"adaptive_max_pool2d", pool_rule<true>, kLowerMax},
    {"adaptive_max_pool2d_backward", pool_backward_rule, kLowerMaxBackward},
});

}  // namespace

std::span<const Entry> pooling_operators() { return kPoolings; }

}  // namespace kiln
