// Pooling of images over small windows, which are unrolled.
#include <array>
#include <optional>

#include "operators/windows.h"

namespace kiln {
namespace {

// Below this, a float quotient floors as the exact one does.
constexpr int64_t kMaxSide = int64_t{1} << 22;

std::optional<Dims> pooled_sizes(const ShapeCall& call) {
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
  return slide(input, input.size(1), window);
}

bool max_pool_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call);
  const at::Tensor& input = call.tensor("self");
  return sizes && call.vouch(input.scalar_type()) &&
         call.give(*sizes, input.scalar_type(), input.suggest_memory_format()) &&
         call.give(*sizes, DType::Long, input.suggest_memory_format());
}

bool max_pool_backward_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call);
  const at::Tensor& input = call.tensor("self");
  return sizes && matches(call.tensor("grad_output"), *sizes, input) &&
         call.tensor("indices").sizes() == IntArrayRef(*sizes) &&
         call.tensor("indices").scalar_type() == DType::Long && call.vouch(input.scalar_type()) &&
         call.give(input.sizes(), input.scalar_type(), input.suggest_memory_format());
}

bool average_pool_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call);
  const at::Tensor& input = call.tensor("self");
  return sizes && call.vouch(input.scalar_type()) &&
         call.give(*sizes, input.scalar_type(), input.suggest_memory_format());
}

bool average_pool_backward_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = pooled_sizes(call);
  const at::Tensor& input = call.tensor("self");
  return sizes && matches(call.tensor("grad_output"), *sizes, input) &&
         call.vouch(input.scalar_type()) &&
         call.give(input.sizes(), input.scalar_type(), input.suggest_memory_format());
}

std::optional<Window> find_window(const Lowerer& lowerer) {
  if (!lowerer.is_vouched()) return std::nullopt;
  const View input = lowerer.tensor("self");
  const Window::Pair taps = pair_argument(lowerer.integers("kernel_size"));
  const Dims stride = lowerer.integers("stride");
  const Window::Pair padding = pair_argument(lowerer.integers("padding"));
  if (taps[0] * taps[1] > lowerer.traits().max_pooling_taps || input.sizes[2] > kMaxSide ||
      input.sizes[3] > kMaxSide) {
    return std::nullopt;
  }
  return Window{.taps = taps,
                .stride = stride.empty() ? taps : pair_argument(stride),
                .origin = {-padding[0], -padding[1]}};
}

bool is_dilated(const Lowerer& lowerer) {
  return pair_argument(lowerer.integers("dilation")) != Window::Pair{1, 1};
}

View first_pixels(const View& images) { return images.first_along(2).first_along(3); }

// A place along the height or the width. One that does not exist has the position of one that does.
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

// Reads a batch of images at any height and width.
class Pixels {
 public:
  Pixels(Lowerer& lowerer, const View& images)
      : lowerer_(lowerer),
        first_(first_pixels(images)),
        down_(lowerer.number(images.strides[2], DType::Long)),
        across_(lowerer.number(images.strides[3], DType::Long)) {}

  Value at(const Place& row, const Place& column) const {
    return lowerer_.gather(first_, row.position * down_ + column.position * across_);
  }

 private:
  Lowerer& lowerer_;
  View first_;
  Value down_;
  Value across_;
};

bool lower_max_pool(Lowerer& lowerer) {
  const std::optional<Window> window = find_window(lowerer);
  if (!window || is_dilated(lowerer)) return false;
  const View input = lowerer.tensor("self");
  lowerer.begin(lowerer.result().sizes);
  const Places rows = taps_along(lowerer, *window, 0, input);
  const Places columns = taps_along(lowerer, *window, 1, input);
  const Pixels pixels(lowerer, input);
  const Value width = lowerer.number(input.sizes[3], DType::Long);
  Value best;
  Value place;
  for (const Place& row : rows) {
    for (const Place& column : columns) {
      const Value x = pixels.at(row, column);
      const Value here = row.position * width + column.position;
      const Value wins = best ? (x > best) | is_nan(x) : Value();
      best = wins ? select(wins, x, best) : x;
      place = wins ? select(wins, here, place) : here;
    }
  }
  lowerer.store(lowerer.result(0), best);
  lowerer.store(lowerer.result(1), place);
  return true;
}

// Each element asks its windows whether it won.
bool lower_max_pool_backward(Lowerer& lowerer) {
  const std::optional<Window> window = find_window(lowerer);
  if (!window || is_dilated(lowerer)) return false;
  const View grad = lowerer.tensor("grad_output");
  const View result = lowerer.result();
  lowerer.begin(result.sizes);
  const Places rows = windows_along(lowerer, *window, 0, grad);
  const Places columns = windows_along(lowerer, *window, 1, grad);
  const Pixels grads(lowerer, grad);
  const Pixels winners(lowerer, lowerer.tensor("indices"));
  const Value row_start = lowerer.index_along(2) * lowerer.number(result.sizes[3], DType::Long);
  const Value here = row_start + lowerer.index_along(3);
  Value total = lowerer.constant(0, math_dtype(result.dtype));
  for (const Place& row : rows) {
    for (const Place& column : columns) {
      const Value won = equal(winners.at(row, column), here);
      total = total + select(won & (row.exists & column.exists), grads.at(row, column), 0);
    }
  }
  lowerer.store(result, total);
  return true;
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

bool lower_average_pool(Lowerer& lowerer) {
  const std::optional<Window> window = find_window(lowerer);
  if (!window) return false;
  const View input = lowerer.tensor("self");
  lowerer.begin(lowerer.result().sizes);
  const Places rows = taps_along(lowerer, *window, 0, input);
  const Places columns = taps_along(lowerer, *window, 1, input);
  const Pixels pixels(lowerer, input);
  Value total = lowerer.constant(0, math_dtype(input.dtype));
  for (const Place& row : rows) {
    for (const Place& column : columns)
      total = total + select(row.exists & column.exists, pixels.at(row, column), 0);
  }
  const Divisor divisor(lowerer, *window);
  const Value row = lowerer.index_along(2);
  lowerer.store(lowerer.result(), total / divisor.at(row, lowerer.index_along(3)));
  return true;
}

bool lower_average_pool_backward(Lowerer& lowerer) {
  const std::optional<Window> window = find_window(lowerer);
  if (!window) return false;
  const View grad = lowerer.tensor("grad_output");
  lowerer.begin(lowerer.result().sizes);
  const Places rows = windows_along(lowerer, *window, 0, grad);
  const Places columns = windows_along(lowerer, *window, 1, grad);
  const Pixels grads(lowerer, grad);
  const Divisor divisor(lowerer, *window);
  Value total = lowerer.constant(0, math_dtype(grad.dtype));
  for (const Place& row : rows) {
    for (const Place& column : columns) {
      const Value whole = grads.at(row, column);
      const Value share = whole / divisor.at(row.position, column.position);
      total = total + select(row.exists & column.exists, share, 0);
    }
  }
  lowerer.store(lowerer.result(), total);
  return true;
}

constexpr auto kPoolings = std::to_array<Entry>({
    {"avg_pool2d", average_pool_rule, lower_average_pool},
    {"avg_pool2d_backward", average_pool_backward_rule, lower_average_pool_backward},
    {"max_pool2d_with_indices", max_pool_rule, lower_max_pool},
    {"max_pool2d_with_indices_backward", max_pool_backward_rule, lower_max_pool_backward},
});

}  // namespace

std::span<const Entry> pooling_operators() { return kPoolings; }

}  // namespace kiln
