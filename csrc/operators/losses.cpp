// Loss functions and their gradients. Those that are not here arrive as simpler operators.
#include <ATen/core/Reduction.h>

#include <array>
#include <optional>

#include "operators/tables.h"

namespace kiln {
namespace {

constexpr size_t kClassDim = 1;

void begin_loss(Lowerer& lowerer, const Quantities& sizes, int64_t reduction) {
  if (reduction == at::Reduction::None) {
    lowerer.begin(sizes);
  } else {
    lowerer.begin_full_reduction(sizes);
  }
}

// The loss's sizes.
std::optional<IntArrayRef> elementwise_loss_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  if (!is_real(input) || !input.is_contiguous() || !matches(call.tensor("target"), input)) {
    return std::nullopt;
  }
  return call.integer("reduction") == at::Reduction::None ? input.sizes() : IntArrayRef();
}

bool elementwise_loss_rule(ShapeCall& call) {
  const std::optional<IntArrayRef> sizes = elementwise_loss_sizes(call);
  return sizes && call.give(*sizes, call.tensor("self").scalar_type());
}

bool elementwise_loss_backward_rule(ShapeCall& call) {
  const std::optional<IntArrayRef> sizes = elementwise_loss_sizes(call);
  return sizes && matches(call.tensor("grad_output"), *sizes, call.tensor("self")) &&
         call.give_like(call.tensor("self"));
}

bool smooth_l1_loss_rule(ShapeCall& call) {
  return call.value("beta").toDouble() >= 0 && elementwise_loss_rule(call);
}

bool huber_loss_rule(ShapeCall& call) {
  return call.value("delta").toDouble() > 0 && elementwise_loss_rule(call);
}

// A loss of each element and its target.
using ElementLoss = Value (*)(Lowerer&, Value x, Value target);

template <ElementLoss kLoss>
bool lower_elementwise_loss(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  const View result = lowerer.result();
  if (input.sizes != lowerer.tensor("target").sizes) return false;
  const int64_t reduction = lowerer.integer("reduction");
  begin_loss(lowerer, input.sizes, reduction);
  const DType dtype = math_dtype(result.dtype);
  const Value x = lowerer.load(input, dtype);
  Value loss = kLoss(lowerer, x, lowerer.operand("target", dtype));
  if (reduction != at::Reduction::None) {
    loss = loss.rounded_to(result.dtype);
    loss = reduction == at::Reduction::Mean ? lowerer.mean(loss) : lowerer.sum(loss);
  }
  lowerer.store(result, loss);
  return true;
}

template <ElementLoss kSlope>
bool lower_elementwise_loss_backward(Lowerer& lowerer) {
  const View result = lowerer.result();
  const View input = lowerer.tensor("self");
  lowerer.begin(result.sizes);
  const DType dtype = math_dtype(result.dtype);
  Value grad = lowerer.operand("grad_output", dtype);
  if (lowerer.integer("reduction") == at::Reduction::Mean) {
    grad = grad / lowerer.number(element_count(input.sizes), dtype);
  }
  const Value x = lowerer.load(input, dtype);
  lowerer.store(result, kSlope(lowerer, x, lowerer.operand("target", dtype)) * grad);
  return true;
}

Value squared(Lowerer& /*lowerer*/, Value x, Value target) { return square(x - target); }

Value squared_slope(Lowerer& /*lowerer*/, Value x, Value target) { return 2 * (x - target); }

Value smooth_l1(Lowerer& lowerer, Value x, Value target) {
  const Value beta = lowerer.operand("beta", x.dtype());
  const Value distance = abs(x - target);
  return select(distance < beta, 0.5 * square(distance) / beta, distance - 0.5 * beta);
}

Value smooth_l1_slope(Lowerer& lowerer, Value x, Value target) {
  const Value beta = lowerer.operand("beta", x.dtype());
  const Value error = x - target;
  return select(error <= -beta, -1, select(error >= beta, 1, error / beta));
}

Value huber(Lowerer& lowerer, Value x, Value target) {
  const Value delta = lowerer.operand("delta", x.dtype());
  const Value distance = abs(x - target);
  return select(distance < delta, 0.5 * square(distance), delta * (distance - 0.5 * delta));
}

Value huber_slope(Lowerer& lowerer, Value x, Value target) {
  const Value delta = lowerer.operand("delta", x.dtype());
  return clamp(x - target, -delta, delta);
}

Value weighted(Lowerer& lowerer, Value value) {
  const Value weight = lowerer.operand("weight", value.dtype());
  return weight ? value * weight : value;
}

// The floors on the logarithms and on the divisor are eager's.
Value cross_entropy(Lowerer& lowerer, Value x, Value target) {
  lowerer.check((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1));
  const Value miss = (target - 1) * maximum(log1p(-x), -100);
  return weighted(lowerer, miss - target * maximum(log(x), -100));
}

Value cross_entropy_slope(Lowerer& lowerer, Value x, Value target) {
  return weighted(lowerer, (x - target) / maximum((1 - x) * x, double{1e-12F}));
}

bool lower_log_sigmoid(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  lowerer.begin(input.sizes);
  const Value x = lowerer.load(input);
  const Value tail = exp(-abs(x));
  lowerer.store(lowerer.result(0), minimum(x, 0) - log1p(tail));
  lowerer.store(lowerer.result(1), tail);
  return true;
}

bool lower_log_sigmoid_backward(Lowerer& lowerer) {
  const View result = lowerer.result();
  lowerer.begin(result.sizes);
  const DType dtype = math_dtype(result.dtype);
  const Value tail = lowerer.operand("buffer", dtype);
  const Value share = tail / (1 + tail);
  const Value slope = select(lowerer.operand("self", dtype) < 0, 1 - share, share);
  lowerer.store(result, slope * lowerer.operand("grad_output", dtype));
  return true;
}

View as_samples(const View& scores) {
  return scores.unsqueezed(scores.rank() == 1 ? dim_bit(0) : 0);
}

// A sample's class and that class's weight. An ignored sample has class 0 and weight 0.
struct Label {
  Value counts;
  Value index;
  Value weight;
};

Label load_label(Lowerer& lowerer, DType dtype) {
  const Value target =
      lowerer.load(lowerer.tensor("target").unsqueezed(dim_bit(kClassDim)), DType::Long);
  const Value counts =
      differs(target, lowerer.number(lowerer.quantity("ignore_index"), DType::Long));
  const Value index = select(counts, target, 0);
  const View weights = lowerer.tensor("weight");
  const Value weight =
      weights ? lowerer.gather(weights, 0, index).to(dtype) : lowerer.constant(1, dtype);
  return {counts, index, select(counts, weight, 0)};
}

// The loss's sizes.
std::optional<Dims> nll_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const at::Tensor& target = call.tensor("target");
  if (!is_real(input) || input.dim() != 2 || input.numel() == 0 ||
      target.scalar_type() != DType::Long || target.sizes() != IntArrayRef(input.size(0)) ||
      !absent_or_matches(call.tensor("weight"), input.size(1), input)) {
    return std::nullopt;
  }
  return call.integer("reduction") == at::Reduction::None ? Dims{input.size(0)} : Dims();
}

bool nll_loss_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = nll_sizes(call);
  const DType dtype = call.tensor("self").scalar_type();
  return sizes && call.give(*sizes, dtype) && call.give({}, dtype);
}

bool lower_nll_loss(Lowerer& lowerer) {
  const View input = as_samples(lowerer.tensor("self"));
  if (lowerer.tensor("weight").rank() > 1) return false;
  // Eager gives a single sample's weight as the total weight, whatever the reduction.
  const bool is_lone = lowerer.tensor("self").rank() == 1;
  int64_t reduction = lowerer.integer("reduction");
  if (is_lone && reduction == at::Reduction::None) reduction = at::Reduction::Sum;
  const DType dtype = math_dtype(input.dtype);
  begin_loss(lowerer, input.first_along(kClassDim).sizes, reduction);
  const Label label = load_label(lowerer, dtype);
  const Value picked = lowerer.gather(input, kClassDim, label.index);
  const Value loss = select(label.counts, -picked * label.weight, 0);
  if (reduction == at::Reduction::None) {
    lowerer.store(lowerer.result(0).unsqueezed(dim_bit(kClassDim)), loss);
    lowerer.begin({});
    lowerer.store(lowerer.result(1), lowerer.constant(0, dtype));
    return true;
  }
  const Value total_weight = lowerer.sum(label.weight);
  const Value total = lowerer.sum(loss);
  lowerer.store(lowerer.result(0), reduction == at::Reduction::Mean ? total / total_weight : total);
  lowerer.store(lowerer.result(1), total_weight);
  return true;
}

bool nll_loss_backward_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = nll_sizes(call);
  const at::Tensor& input = call.tensor("self");
  return sizes && matches(call.tensor("grad_output"), *sizes, input) &&
         matches(call.tensor("total_weight"), {}, input) && call.give_like(input);
}

bool lower_nll_loss_backward(Lowerer& lowerer) {
  const View result = as_samples(lowerer.result());
  if (lowerer.tensor("weight").rank() > 1) return false;
  const int64_t reduction = lowerer.integer("reduction");
  const DType dtype = math_dtype(result.dtype);
  // The check is a separate piece, so that the gradient can reuse the scores' memory.
  lowerer.begin(result.first_along(kClassDim).sizes);
  const Value index = load_label(lowerer, dtype).index;
  lowerer.check((index >= 0) & (index < lowerer.number(result.sizes[kClassDim], DType::Long)));
  lowerer.begin(result.sizes);
  const Label label = load_label(lowerer, dtype);
  const View grads = lowerer.tensor("grad_output");
  Value grad = lowerer.load(
      reduction == at::Reduction::None ? grads.unsqueezed(dim_bit(kClassDim)) : grads, dtype);
  if (reduction == at::Reduction::Mean) grad = grad / lowerer.operand("total_weight", dtype);
  const Value at_label = select(label.counts, -grad * label.weight, 0);
  lowerer.store(result, select(equal(lowerer.index_along(kClassDim), label.index), at_label, 0));
  return true;
}

constexpr auto kLosses = std::to_array<Entry>({
    {"mse_loss", elementwise_loss_rule, lower_elementwise_loss<squared>},
    {"mse_loss_backward", elementwise_loss_backward_rule,
     lower_elementwise_loss_backward<squared_slope>},
    {"smooth_l1_loss", smooth_l1_loss_rule, lower_elementwise_loss<smooth_l1>},
    {"smooth_l1_loss_backward", elementwise_loss_backward_rule,
     lower_elementwise_loss_backward<smooth_l1_slope>, RecordWhole},
    {"huber_loss", huber_loss_rule, lower_elementwise_loss<huber>},
    {"huber_loss_backward", elementwise_loss_backward_rule,
     lower_elementwise_loss_backward<huber_slope>, RecordWhole},
    {"binary_cross_entropy", nullptr, lower_elementwise_loss<cross_entropy>, CanFail},
    {"binary_cross_entropy_backward", nullptr,
     lower_elementwise_loss_backward<cross_entropy_slope>},
    {"log_sigmoid_forward", nullptr, lower_log_sigmoid},
    {"log_sigmoid_backward", nullptr, lower_log_sigmoid_backward},
    {"nll_loss_forward", nll_loss_rule, lower_nll_loss, CanFail},
    {"nll_loss_backward", nll_loss_backward_rule, lower_nll_loss_backward, CanFail},
    {"nll_loss2d_forward", nullptr, lower_nll_loss, CanFail},
    {"nll_loss2d_backward", nullptr, lower_nll_loss_backward, CanFail},
});

}  // namespace

std::span<const Entry> loss_operators() { return kLosses; }

}  // namespace kiln
