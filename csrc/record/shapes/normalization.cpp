// Softmax, layer and batch norm, and losses. The lowerings list their arguments.
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <array>
#include <optional>

#include "record/shapes/shapes.h"

namespace kiln {
namespace {

bool softmax(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  return is_real(input) && is_dim_of(call.integer(1), input) && !call.flag(2) &&
         call.give_like(input);
}

bool softmax_backward(ShapeCall& call) {
  const at::Tensor& grad = call.tensor(0);
  return is_real(grad) && matches(call.tensor(1), grad) && is_dim_of(call.integer(2), grad) &&
         call.args[3].toScalarType() == grad.scalar_type() && call.give_like(grad);
}

// The sizes of the mean and the deviation. The weight is at `weight_arg`, and the bias after it.
std::optional<Dims> row_sizes(const ShapeCall& call, const at::Tensor& input,
                              const Dims& normalized, size_t weight_arg) {
  if (!is_real(input) || input.numel() == 0 || normalized.empty() ||
      normalized.size() > input.sizes().size() ||
      input.sizes().slice(input.dim() - normalized.size()) != IntArrayRef(normalized) ||
      !absent_or_matches(call.tensor(weight_arg), normalized, input) ||
      !absent_or_matches(call.tensor(weight_arg + 1), normalized, input)) {
    return std::nullopt;
  }
  Dims sizes(input.sizes());
  std::fill(sizes.end() - normalized.size(), sizes.end(), 1);
  return sizes;
}

bool layer_norm(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  const std::optional<Dims> rows = row_sizes(call, input, call.integers(1), 2);
  return rows && call.give_like(input) && call.give(*rows, input.scalar_type()) &&
         call.give(*rows, input.scalar_type());
}

bool layer_norm_backward(ShapeCall& call) {
  const at::Tensor& input = call.tensor(1);
  const std::optional<Dims> rows = row_sizes(call, input, call.integers(2), 5);
  if (!rows || !matches(call.tensor(0), input) || !matches(call.tensor(3), *rows, input) ||
      !matches(call.tensor(4), *rows, input)) {
    return false;
  }
  return std::ranges::all_of(std::array{1, 5, 6}, [&](size_t arg) {
    if (!call.wants_next(7)) return call.give_undefined();
    return call.tensor(arg).defined() && call.give_like(call.tensor(arg));
  });
}

// The optional tensors from `first` to `last` hold one number for each channel.
bool is_plain_batch_norm(const ShapeCall& call, const at::Tensor& input, size_t first,
                         size_t last) {
  if (!is_real(input) || input.dim() < 2 || input.numel() == 0 ||
      !input.is_contiguous(input.suggest_memory_format())) {
    return false;
  }
  for (size_t arg = first; arg <= last; ++arg) {
    if (!absent_or_matches(call.tensor(arg), input.size(1), input)) return false;
  }
  return true;
}

// (input, weight?, bias?, running_mean?, running_var?, training, momentum, eps)
bool batch_norm(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  const bool has_statistics = call.tensor(3).defined();
  if (!is_plain_batch_norm(call, input, 1, 4) || has_statistics != call.tensor(4).defined() ||
      !(has_statistics || call.flag(5))) {
    return false;
  }
  const DType dtype = input.scalar_type();
  const int64_t saved = call.flag(5) ? input.size(1) : 0;
  const auto format =
      input.is_contiguous() ? at::MemoryFormat::Contiguous : input.suggest_memory_format();
  return call.give(input.sizes(), dtype, format) && call.give(saved, dtype) &&
         call.give(saved, dtype);
}

// (grad, input, weight?, running_mean?, running_var?, mean?, invstd?, training, eps, mask)
bool batch_norm_backward(ShapeCall& call) {
  const at::Tensor& input = call.tensor(1);
  if (!is_plain_batch_norm(call, input, 2, call.flag(7) ? 6 : 4) ||
      !matches(call.tensor(0), input) || !call.wants_next(9) ||
      !call.give(input.sizes(), input.scalar_type(), input.suggest_memory_format())) {
    return false;
  }
  for (int parameter = 0; parameter < 2; ++parameter) {
    call.wants_next(9) ? call.give(input.size(1), input.scalar_type()) : call.give_undefined();
  }
  return true;
}

// The loss's sizes. The input is at `first`, and the target, weight and reduction follow it.
std::optional<Dims> nll_sizes(const ShapeCall& call, size_t first) {
  const at::Tensor& input = call.tensor(first);
  const at::Tensor& target = call.tensor(first + 1);
  if (!is_real(input) || input.dim() != 2 || input.numel() == 0 ||
      target.scalar_type() != DType::Long || target.sizes() != IntArrayRef(input.size(0)) ||
      !absent_or_matches(call.tensor(first + 2), input.size(1), input)) {
    return std::nullopt;
  }
  return call.integer(first + 3) == at::Reduction::None ? Dims{input.size(0)} : Dims();
}

bool nll_loss(ShapeCall& call) {
  const std::optional<Dims> sizes = nll_sizes(call, 0);
  const DType dtype = call.tensor(0).scalar_type();
  return sizes && call.give(*sizes, dtype) && call.give({}, dtype);
}

bool nll_loss_backward(ShapeCall& call) {
  const std::optional<Dims> sizes = nll_sizes(call, 1);
  const at::Tensor& input = call.tensor(1);
  return sizes && matches(call.tensor(0), *sizes, input) && matches(call.tensor(6), {}, input) &&
         call.give_like(input);
}

// The loss's sizes. The input is at `first`, and the target and reduction follow it.
std::optional<IntArrayRef> squared_error_sizes(const ShapeCall& call, size_t first) {
  const at::Tensor& input = call.tensor(first);
  if (!is_real(input) || !input.is_contiguous() || !matches(call.tensor(first + 1), input)) {
    return std::nullopt;
  }
  return call.integer(first + 2) == at::Reduction::None ? input.sizes() : IntArrayRef();
}

bool mse_loss(ShapeCall& call) {
  const std::optional<IntArrayRef> sizes = squared_error_sizes(call, 0);
  return sizes && call.give(*sizes, call.tensor(0).scalar_type());
}

bool mse_loss_backward(ShapeCall& call) {
  const std::optional<IntArrayRef> sizes = squared_error_sizes(call, 1);
  return sizes && matches(call.tensor(0), *sizes, call.tensor(1)) && call.give_like(call.tensor(1));
}

// (self, target, reduction, beta)
bool smooth_l1_loss(ShapeCall& call) { return call.args[3].toDouble() >= 0 && mse_loss(call); }

// (self, target, reduction, delta)
bool huber_loss(ShapeCall& call) { return call.args[3].toDouble() > 0 && mse_loss(call); }

constexpr auto kNormalizationRules = std::to_array<NamedRule>({
    {"_softmax", softmax},
    {"_log_softmax", softmax},
    {"_softmax_backward_data", softmax_backward},
    {"_log_softmax_backward_data", softmax_backward},
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", layer_norm_backward},
    {"native_batch_norm", batch_norm},
    {"native_batch_norm_backward", batch_norm_backward},
    {"nll_loss_forward", nll_loss},
    {"nll_loss_backward", nll_loss_backward},
    {"mse_loss", mse_loss},
    {"mse_loss_backward", mse_loss_backward},
    {"smooth_l1_loss", smooth_l1_loss},
    {"huber_loss", huber_loss},
});

}  // namespace

std::span<const NamedRule> normalization_rules() { return kNormalizationRules; }

}  // namespace kiln
