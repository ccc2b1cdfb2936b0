// Softmax and layer norm. RMS norm arrives as a mean and pointwise operators, which fuse as well.
#include <array>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

void begin_along(Lowerer& lowerer, const View& view, int dim_arg) {
  lowerer.begin(view.sizes, dim_bit(wrap_dim(lowerer.integer(dim_arg), view.rank())));
}

// (self, dim, half_to_float)
template <bool kIsLog>
bool softmax(Lowerer& lowerer) {
  const View input = lowerer.tensor(0);
  begin_along(lowerer, input, 1);
  const Value x = lowerer.load(input);
  const Value shifted = x - lowerer.reduce(Prim::ReduceMax, x);
  const Value weight = exp(shifted);
  const Value total = lowerer.sum(weight);
  lowerer.store(lowerer.result(), kIsLog ? shifted - log(total) : weight * (1 / total));
  return true;
}

// (grad_output, output, dim, input_dtype)
template <bool kIsLog>
bool softmax_backward(Lowerer& lowerer) {
  const View result = lowerer.result();
  begin_along(lowerer, result, 2);
  const Value grad = lowerer.load(lowerer.tensor(0));
  const Value output = lowerer.load(lowerer.tensor(1), grad.dtype());
  lowerer.store(result, kIsLog ? grad - exp(output) * lowerer.sum(grad)
                               : (grad - lowerer.sum(grad * output)) * output);
  return true;
}

DimMask leading_dims(const View& input, size_t normalized_rank) {
  return first_dims(input.rank() - normalized_rank);
}

// (input, normalized_shape, weight?, bias?, eps) -> (output, mean, rstd)
bool layer_norm(Lowerer& lowerer) {
  const View input = lowerer.tensor(0);
  lowerer.begin(input.sizes, ~leading_dims(input, lowerer.integers(1).size()));
  const Value x = lowerer.load(input);
  const DType dtype = x.dtype();
  const Value mean = lowerer.mean(x);
  const Value centered = x - mean;
  const Value rstd = 1 / sqrt(lowerer.mean(square(centered)) + lowerer.operand(4, dtype));
  Value output = centered * rstd;
  if (const Value weight = lowerer.operand(2, dtype)) output = output * weight;
  if (const Value bias = lowerer.operand(3, dtype)) output = output + bias;
  lowerer.store(lowerer.result(0), output);
  lowerer.store(lowerer.result(1), mean);
  lowerer.store(lowerer.result(2), rstd);
  return true;
}

// (grad, input, normalized_shape, mean, rstd, weight?, bias?, mask) -> (input, weight, bias)
bool layer_norm_backward(Lowerer& lowerer) {
  const View input = lowerer.tensor(1);
  if (lowerer.tensor(3).rank() != input.rank() || lowerer.tensor(4).rank() != input.rank()) {
    return false;
  }
  const DimMask leading = leading_dims(input, lowerer.integers(2).size());
  const DType dtype = math_dtype(input.dtype);
  Value grad;
  Value rstd;
  Value normalized;
  const auto begin = [&](DimMask reduced) {
    lowerer.begin(input.sizes, reduced);
    grad = lowerer.operand(0, dtype);
    rstd = lowerer.operand(4, dtype);
    const Value x = lowerer.load(input);
    normalized = (x - lowerer.operand(3, dtype)) * rstd;
  };

  // The parameters go first, which leaves the input's gradient open to fuse with what follows.
  if (lowerer.result(1) || lowerer.result(2)) {
    begin(leading);
    if (const View weight = lowerer.result(1))
      lowerer.store(weight, lowerer.sum(grad * normalized));
    if (const View bias = lowerer.result(2)) lowerer.store(bias, lowerer.sum(grad));
  }
  if (const View result = lowerer.result(0)) {
    begin(~leading);
    if (const Value weight = lowerer.operand(5, dtype)) grad = grad * weight;
    const Value centered = grad - lowerer.mean(grad);
    lowerer.store(result, (centered - normalized * lowerer.mean(grad * normalized)) * rstd);
  }
  return true;
}

constexpr auto kOperators = std::to_array<Lowering>({
    {"_softmax", softmax<false>},
    {"_log_softmax", softmax<true>},
    {"_softmax_backward_data", softmax_backward<false>},
    {"_log_softmax_backward_data", softmax_backward<true>},
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", layer_norm_backward},
});

}  // namespace

std::span<const Lowering> normalization_operators() { return kOperators; }

}  // namespace kiln
