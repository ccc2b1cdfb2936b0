// Softmax, layer and batch norm. RMS norm arrives as a mean and pointwise operators, which fuse as
// well.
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
  lowerer.begin(input.sizes, ~leading_dims(input, lowerer.length(1)));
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
  const DimMask leading = leading_dims(input, lowerer.length(2));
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

// Loops over a batch, in which a vector with an element for each channel lines up with dimension 1.
class Channels {
 public:
  Channels(Lowerer& lowerer, const View& batch, bool reduces)
      : lowerer_(lowerer),
        trailing_(first_dims(batch.rank() - 2) << 1U),
        dtype_(math_dtype(batch.dtype)) {
    lowerer.begin(batch.sizes, reduces ? ~dim_bit(1) : 0);
  }

  // Empty for None.
  Value load(int arg) const {
    return lowerer_.is_none(arg)
               ? Value()
               : lowerer_.load(lowerer_.tensor(arg).unsqueezed(trailing_), dtype_);
  }
  void store(const View& vector, Value value) const {
    if (vector) lowerer_.store(vector.unsqueezed(trailing_), value);
  }
  // From a variance, and the argument that holds eps.
  Value inverse_deviation(Value variance, int eps_arg) const {
    return 1 / sqrt(variance + lowerer_.operand(eps_arg, dtype_));
  }

 private:
  Lowerer& lowerer_;
  DimMask trailing_;
  DType dtype_;
};

bool has_channel_vectors(Lowerer& lowerer, const View& batch, int first, int last) {
  if (batch.rank() < 2) return false;
  for (int arg = first; arg <= last; ++arg) {
    if (lowerer.tensor(arg).rank() > 1) return false;
  }
  return true;
}

// (input, weight?, bias?, running_mean?, running_var?, training, momentum, eps) -> (output, mean,
// invstd)
bool batch_norm(Lowerer& lowerer) {
  const View input = lowerer.tensor(0);
  const bool trains = lowerer.flag(5);
  if (!has_channel_vectors(lowerer, input, 1, 4) || (!trains && lowerer.is_none(3))) return false;
  const Channels channels(lowerer, input, trains);
  const Value x = lowerer.load(input);
  const Value mean = trains ? lowerer.mean(x) : channels.load(3);
  const Value centered = x - mean;
  const Value variance = trains ? lowerer.mean(square(centered)) : channels.load(4);
  const Value invstd = channels.inverse_deviation(variance, 7);
  const Value weight = channels.load(1);
  const Value bias = channels.load(2);
  const Value scaled = centered * (weight ? invstd * weight : invstd);
  lowerer.store(lowerer.result(0), bias ? scaled + bias : scaled);
  if (!trains) return true;

  channels.store(lowerer.result(1), mean);
  channels.store(lowerer.result(2), invstd);
  const Value momentum = lowerer.operand(6, x.dtype());
  const Value count = lowerer.reduced_count(x.dtype());
  const auto update = [&](int arg, Value batch) {
    if (const Value running = channels.load(arg))
      channels.store(lowerer.tensor(arg), momentum * batch + (1 - momentum) * running);
  };
  update(3, mean);
  update(4, variance * count / (count - 1));
  return true;
}

// (grad, input, weight?, running_mean?, running_var?, mean?, invstd?, training, eps, mask) ->
// (input, weight, bias)
bool batch_norm_backward(Lowerer& lowerer) {
  const View input = lowerer.tensor(1);
  const bool trains = lowerer.flag(7);
  const int statistics = trains ? 5 : 3;
  if (!has_channel_vectors(lowerer, input, 2, 6) || lowerer.is_none(statistics) ||
      lowerer.is_none(statistics + 1))
    return false;
  const Channels channels(lowerer, input, /*reduces=*/true);
  const Value invstd = trains ? channels.load(6) : channels.inverse_deviation(channels.load(4), 8);
  const Value x = lowerer.load(input);
  const Value normalized = (x - channels.load(statistics)) * invstd;
  const Value grad = lowerer.operand(0, x.dtype());
  const Value along_weight = lowerer.sum(grad * normalized);
  const Value along_bias = lowerer.sum(grad);
  channels.store(lowerer.result(1), along_weight);
  channels.store(lowerer.result(2), along_bias);
  if (const View result = lowerer.result(0)) {
    const Value count = lowerer.reduced_count(x.dtype());
    const Value weight = channels.load(2);
    const Value free =
        trains ? grad - along_bias / count - normalized * (along_weight / count) : grad;
    lowerer.store(result, free * (weight ? invstd * weight : invstd));
  }
  return true;
}

constexpr auto kNormalizations = std::to_array<Lowering>({
    {"_softmax", softmax<false>},
    {"_log_softmax", softmax<true>},
    {"_softmax_backward_data", softmax_backward<false>},
    {"_log_softmax_backward_data", softmax_backward<true>},
    {"native_batch_norm", batch_norm},
    {"native_batch_norm_backward", batch_norm_backward},
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", layer_norm_backward},
});

}  // namespace

std::span<const Lowering> normalization_operators() { return kNormalizations; }

}  // namespace kiln
