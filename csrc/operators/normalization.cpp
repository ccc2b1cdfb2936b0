// Softmax, and layer, batch and weight norm. RMS norm arrives as a mean and pointwise operators,
// which fuse as well.
#include <algorithm>
#include <array>
#include <optional>

#include "operators/tables.h"

namespace kiln {
namespace {

void begin_along(Lowerer& lowerer, const View& view) {
  lowerer.begin(view.sizes, dim_bit(wrap_dim(lowerer.integer("dim"), view.rank())));
}

bool softmax_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  return is_real(input) && is_dim_of(call.integer("dim"), input) && !call.flag("half_to_float") &&
         call.give_like(input);
}

template <bool kIsLog>
bool lower_softmax(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  begin_along(lowerer, input);
  const Value x = lowerer.load(input);
  const Value shifted = x - lowerer.reduce(Prim::ReduceMax, x);
  const Value weight = exp(shifted);
  const Value total = lowerer.sum(weight);
  lowerer.store(lowerer.result(), kIsLog ? shifted - log(total) : weight * (1 / total));
  return true;
}

bool softmax_backward_rule(ShapeCall& call) {
  const at::Tensor& grad = call.tensor("grad_output");
  return is_real(grad) && matches(call.tensor("output"), grad) &&
         is_dim_of(call.integer("dim"), grad) &&
         call.value("input_dtype").toScalarType() == grad.scalar_type() && call.give_like(grad);
}

template <bool kIsLog>
bool lower_softmax_backward(Lowerer& lowerer) {
  const View result = lowerer.result();
  begin_along(lowerer, result);
  const Value grad = lowerer.load(lowerer.tensor("grad_output"));
  const Value output = lowerer.load(lowerer.tensor("output"), grad.dtype());
  lowerer.store(result, kIsLog ? grad - exp(output) * lowerer.sum(grad)
                               : (grad - lowerer.sum(grad * output)) * output);
  return true;
}

// The sizes of the mean and the deviation.
std::optional<Dims> row_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  const Dims normalized = call.integers("normalized_shape");
  if (!is_real(input) || input.numel() == 0 || normalized.empty() ||
      normalized.size() > input.sizes().size() ||
      input.sizes().slice(input.dim() - normalized.size()) != IntArrayRef(normalized) ||
      !absent_or_matches(call.tensor("weight"), normalized, input) ||
      !absent_or_matches(call.tensor("bias"), normalized, input)) {
    return std::nullopt;
  }
  Dims sizes(input.sizes());
  std::fill(sizes.end() - normalized.size(), sizes.end(), 1);
  return sizes;
}

DimMask leading_dims(const View& input, size_t normalized_rank) {
  return first_dims(input.rank() - normalized_rank);
}

bool layer_norm_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  const std::optional<Dims> rows = row_sizes(call);
  return rows && call.give_like(input) && call.give(*rows, input.scalar_type()) &&
         call.give(*rows, input.scalar_type());
}

bool lower_layer_norm(Lowerer& lowerer) {
  const View input = lowerer.tensor("input");
  lowerer.begin(input.sizes, ~leading_dims(input, lowerer.length("normalized_shape")));
  const Value x = lowerer.load(input);
  const DType dtype = x.dtype();
  const Value mean = lowerer.mean(x);
  const Value centered = x - mean;
  const Value rstd = 1 / sqrt(lowerer.mean(square(centered)) + lowerer.operand("eps", dtype));
  Value output = centered * rstd;
  if (const Value weight = lowerer.operand("weight", dtype)) output = output * weight;
  if (const Value bias = lowerer.operand("bias", dtype)) output = output + bias;
  lowerer.store(lowerer.result(0), output);
  lowerer.store(lowerer.result(1), mean);
  lowerer.store(lowerer.result(2), rstd);
  return true;
}

bool layer_norm_backward_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  const std::optional<Dims> rows = row_sizes(call);
  if (!rows || !matches(call.tensor("grad_out"), input) ||
      !matches(call.tensor("mean"), *rows, input) || !matches(call.tensor("rstd"), *rows, input)) {
    return false;
  }
  return std::ranges::all_of(ArgNames{"input", "weight", "bias"}, [&](ArgName arg) {
    if (!call.wants_next("output_mask")) return call.give_undefined();
    return call.tensor(arg).defined() && call.give_like(call.tensor(arg));
  });
}

bool lower_layer_norm_backward(Lowerer& lowerer) {
  const View input = lowerer.tensor("input");
  if (lowerer.tensor("mean").rank() != input.rank() ||
      lowerer.tensor("rstd").rank() != input.rank()) {
    return false;
  }
  const DimMask leading = leading_dims(input, lowerer.length("normalized_shape"));
  const DType dtype = math_dtype(input.dtype);
  Value grad;
  Value rstd;
  Value normalized;
  const auto begin = [&](DimMask reduced) {
    lowerer.begin(input.sizes, reduced);
    grad = lowerer.operand("grad_out", dtype);
    rstd = lowerer.operand("rstd", dtype);
    const Value x = lowerer.load(input);
    normalized = (x - lowerer.operand("mean", dtype)) * rstd;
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
    if (const Value weight = lowerer.operand("weight", dtype)) grad = grad * weight;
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
  Value load(ArgName arg) const {
    return lowerer_.is_none(arg)
               ? Value()
               : lowerer_.load(lowerer_.tensor(arg).unsqueezed(trailing_), dtype_);
  }
  void store(const View& vector, Value value) const {
    if (vector) lowerer_.store(vector.unsqueezed(trailing_), value);
  }
  Value inverse_deviation(Value variance) const {
    return 1 / sqrt(variance + lowerer_.operand("eps", dtype_));
  }

 private:
  Lowerer& lowerer_;
  DimMask trailing_;
  DType dtype_;
};

// Each of `vectors` is None, or holds one number for each channel.
bool is_plain_batch_norm(const ShapeCall& call, ArgNames vectors) {
  const at::Tensor& input = call.tensor("input");
  return is_real(input) && input.dim() >= 2 && input.numel() > 0 &&
         input.is_contiguous(input.suggest_memory_format()) &&
         std::ranges::all_of(vectors, [&](ArgName arg) {
           return absent_or_matches(call.tensor(arg), input.size(1), input);
         });
}

bool has_channel_vectors(const Lowerer& lowerer, ArgNames vectors) {
  return lowerer.tensor("input").rank() >= 2 &&
         std::ranges::all_of(vectors, [&](ArgName arg) { return lowerer.tensor(arg).rank() <= 1; });
}

bool batch_norm_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  const bool has_statistics = call.tensor("running_mean").defined();
  if (!is_plain_batch_norm(call, {"weight", "bias", "running_mean", "running_var"}) ||
      has_statistics != call.tensor("running_var").defined() ||
      !(has_statistics || call.flag("training"))) {
    return false;
  }
  const DType dtype = input.scalar_type();
  const int64_t saved = call.flag("training") ? input.size(1) : 0;
  const auto format =
      input.is_contiguous() ? at::MemoryFormat::Contiguous : input.suggest_memory_format();
  return call.give(input.sizes(), dtype, format) && call.give(saved, dtype) &&
         call.give(saved, dtype);
}

bool lower_batch_norm(Lowerer& lowerer) {
  const View input = lowerer.tensor("input");
  const bool trains = lowerer.flag("training");
  if (!has_channel_vectors(lowerer, {"weight", "bias", "running_mean", "running_var"}) ||
      (!trains && lowerer.is_none("running_mean")))
    return false;
  const Channels channels(lowerer, input, trains);
  const Value x = lowerer.load(input);
  const Value mean = trains ? lowerer.mean(x) : channels.load("running_mean");
  const Value centered = x - mean;
  const Value variance = trains ? lowerer.mean(square(centered)) : channels.load("running_var");
  const Value invstd = channels.inverse_deviation(variance);
  const Value weight = channels.load("weight");
  const Value bias = channels.load("bias");
  const Value scaled = centered * (weight ? invstd * weight : invstd);
  lowerer.store(lowerer.result(0), bias ? scaled + bias : scaled);
  if (!trains) return true;

  channels.store(lowerer.result(1), mean);
  channels.store(lowerer.result(2), invstd);
  const Value momentum = lowerer.operand("momentum", x.dtype());
  const Value count = lowerer.reduced_count(x.dtype());
  const auto update = [&](ArgName arg, Value batch) {
    if (const Value running = channels.load(arg))
      channels.store(lowerer.tensor(arg), momentum * batch + (1 - momentum) * running);
  };
  update("running_mean", mean);
  update("running_var", variance * count / (count - 1));
  return true;
}

bool batch_norm_backward_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("input");
  if (!is_plain_batch_norm(call, {"weight", "running_mean", "running_var"}) ||
      (call.flag("train") && !is_plain_batch_norm(call, {"save_mean", "save_invstd"})) ||
      !matches(call.tensor("grad_out"), input) || !call.wants_next("output_mask") ||
      !call.give(input.sizes(), input.scalar_type(), input.suggest_memory_format())) {
    return false;
  }
  for (int parameter = 0; parameter < 2; ++parameter) {
    call.wants_next("output_mask") ? call.give(input.size(1), input.scalar_type())
                                   : call.give_undefined();
  }
  return true;
}

bool lower_batch_norm_backward(Lowerer& lowerer) {
  const View input = lowerer.tensor("input");
  const bool trains = lowerer.flag("train");
  const ArgName center = trains ? ArgName("save_mean") : "running_mean";
  const ArgName spread = trains ? ArgName("save_invstd") : "running_var";
  if (!has_channel_vectors(lowerer,
                           {"weight", "running_mean", "running_var", "save_mean", "save_invstd"}) ||
      lowerer.is_none(center) || lowerer.is_none(spread))
    return false;
  const Channels channels(lowerer, input, /*reduces=*/true);
  const Value invstd =
      trains ? channels.load(spread) : channels.inverse_deviation(channels.load(spread));
  const Value x = lowerer.load(input);
  const Value normalized = (x - channels.load(center)) * invstd;
  const Value grad = lowerer.operand("grad_out", x.dtype());
  const Value along_weight = lowerer.sum(grad * normalized);
  const Value along_bias = lowerer.sum(grad);
  channels.store(lowerer.result(1), along_weight);
  channels.store(lowerer.result(2), along_bias);
  if (const View result = lowerer.result(0)) {
    const Value count = lowerer.reduced_count(x.dtype());
    const Value weight = channels.load("weight");
    const Value free =
        trains ? grad - along_bias / count - normalized * (along_weight / count) : grad;
    lowerer.store(result, free * (weight ? invstd * weight : invstd));
  }
  return true;
}

// The sizes of the magnitudes, if the direction and `dim` are as ATen's kernels assume.
std::optional<Dims> magnitude_sizes(const ShapeCall& call, const at::Tensor& direction) {
  const int64_t dim = call.integer("dim");
  if (!is_real(direction) || direction.dim() == 0 || direction.numel() == 0 ||
      !direction.is_contiguous() || (dim != 0 && dim != direction.dim() - 1)) {
    return std::nullopt;
  }
  Dims sizes(direction.sizes().size(), 1);
  sizes[dim] = direction.size(dim);
  return sizes;
}

bool weight_norm_rule(ShapeCall& call) {
  const at::Tensor& direction = call.tensor("v");
  const at::Tensor& magnitude = call.tensor("g");
  const std::optional<Dims> sizes = magnitude_sizes(call, direction);
  return sizes && matches(magnitude, *sizes, direction) && magnitude.is_contiguous() &&
         call.mark_validated(direction.scalar_type()) && call.give_like(direction) &&
         call.give_strided(*sizes, magnitude.strides(), math_dtype(direction.scalar_type()));
}

bool lower_weight_norm(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  const View direction = lowerer.tensor("v");
  lowerer.begin(direction.sizes, ~dim_bit(lowerer.integer("dim")));
  const Value v = lowerer.load(direction);
  const Value norm = sqrt(lowerer.sum(square(v)));
  lowerer.store(lowerer.result(0), v * (lowerer.operand("g", v.dtype()) / norm));
  lowerer.store(lowerer.result(1), norm);
  return true;
}

bool weight_norm_backward_rule(ShapeCall& call) {
  const at::Tensor& direction = call.tensor("saved_v");
  const at::Tensor& magnitude = call.tensor("saved_g");
  const at::Tensor& norms = call.tensor("saved_norms");
  const std::optional<Dims> sizes = magnitude_sizes(call, direction);
  return sizes && matches(magnitude, *sizes, direction) && magnitude.is_contiguous() &&
         matches(call.tensor("grad_w"), direction) && call.tensor("grad_w").is_contiguous() &&
         norms.sizes() == magnitude.sizes() && norms.is_contiguous() &&
         norms.scalar_type() == math_dtype(direction.scalar_type()) &&
         call.mark_validated(direction.scalar_type()) && call.give_like(direction) &&
         call.give_like(magnitude);
}

bool lower_weight_norm_backward(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  const View direction = lowerer.tensor("saved_v");
  lowerer.begin(direction.sizes, ~dim_bit(lowerer.integer("dim")));
  const Value v = lowerer.load(direction);
  const Value grad = lowerer.operand("grad_w", v.dtype());
  const Value norm = lowerer.operand("saved_norms", v.dtype());
  const Value factor = lowerer.operand("saved_g", v.dtype()) / norm;
  const Value along_magnitude = lowerer.sum(grad * v) / norm;
  lowerer.store(lowerer.result(0), factor * grad - factor * along_magnitude / norm * v);
  lowerer.store(lowerer.result(1), along_magnitude);
  return true;
}

constexpr HiddenWrites kRunningStatistics{{"running_mean", "running_var"}, "training"};

constexpr auto kNormalizations = std::to_array<Entry>({
    {"_softmax", softmax_rule, lower_softmax<false>},
    {"_log_softmax", softmax_rule, lower_softmax<true>},
    {"_softmax_backward_data", softmax_backward_rule, lower_softmax_backward<false>},
    {"_log_softmax_backward_data", softmax_backward_rule, lower_softmax_backward<true>},
    {"native_layer_norm", layer_norm_rule, lower_layer_norm},
    {"native_layer_norm_backward", layer_norm_backward_rule, lower_layer_norm_backward},
    {.name = "native_batch_norm",
     .rule = batch_norm_rule,
     .lower = lower_batch_norm,
     .hidden_writes = kRunningStatistics},
    {"native_batch_norm_backward", batch_norm_backward_rule, lower_batch_norm_backward},
    {"_weight_norm_interface", weight_norm_rule, lower_weight_norm},
    {"_weight_norm_interface_backward", weight_norm_backward_rule, lower_weight_norm_backward},
    {.name = "native_batch_norm.out", .hidden_writes = kRunningStatistics},
    {.name = "batch_norm_update_stats", .hidden_writes = {kRunningStatistics.args}},
});

}  // namespace

std::span<const Entry> normalization_operators() { return kNormalizations; }

}  // namespace kiln
