// Loss functions and their gradients. Those that are not here arrive as simpler operators.
#include <ATen/core/Reduction.h>

#include <array>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

constexpr size_t kClassDim = 1;

void begin_loss(Lowerer& lowerer, const Quantities& sizes, int64_t reduction) {
  if (reduction == at::Reduction::None) {
    lowerer.begin(sizes);
  } else {
    lowerer.begin_total(sizes);
  }
}

// A loss of each element and its target. `extra` is the argument after `reduction`, if any.
using ElementLoss = Value (*)(Lowerer&, Value x, Value target, int extra);

// (self, target, ..., reduction, ...)
template <ElementLoss kLoss, int kReductionArg>
bool elementwise_loss(Lowerer& lowerer) {
  const View input = lowerer.tensor(0);
  const View result = lowerer.result();
  if (input.sizes != lowerer.tensor(1).sizes) return false;
  const int64_t reduction = lowerer.integer(kReductionArg);
  begin_loss(lowerer, input.sizes, reduction);
  const DType dtype = math_dtype(result.dtype);
  const Value x = lowerer.load(input, dtype);
  Value loss = kLoss(lowerer, x, lowerer.operand(1, dtype), kReductionArg + 1);
  if (reduction != at::Reduction::None) {
    loss = loss.rounded_to(result.dtype);
    loss = reduction == at::Reduction::Mean ? lowerer.mean(loss) : lowerer.sum(loss);
  }
  lowerer.store(result, loss);
  return true;
}

// (grad, self, target, ..., reduction, ...)
template <ElementLoss kSlope, int kReductionArg>
bool elementwise_loss_backward(Lowerer& lowerer) {
  const View result = lowerer.result();
  const View input = lowerer.tensor(1);
  lowerer.begin(result.sizes);
  const DType dtype = math_dtype(result.dtype);
  Value grad = lowerer.operand(0, dtype);
  if (lowerer.integer(kReductionArg) == at::Reduction::Mean) {
    grad = grad / lowerer.number(element_count(input.sizes), dtype);
  }
  const Value x = lowerer.load(input, dtype);
  lowerer.store(result, kSlope(lowerer, x, lowerer.operand(2, dtype), kReductionArg + 1) * grad);
  return true;
}

Value squared(Lowerer& /*lowerer*/, Value x, Value target, int /*extra*/) {
  return square(x - target);
}

Value squared_slope(Lowerer& /*lowerer*/, Value x, Value target, int /*extra*/) {
  return 2 * (x - target);
}

Value smooth_l1(Lowerer& lowerer, Value x, Value target, int extra) {
  const Value beta = lowerer.operand(extra, x.dtype());
  const Value distance = abs(x - target);
  return select(distance < beta, 0.5 * square(distance) / beta, distance - 0.5 * beta);
}

Value smooth_l1_slope(Lowerer& lowerer, Value x, Value target, int extra) {
  const Value beta = lowerer.operand(extra, x.dtype());
  const Value error = x - target;
  return select(error <= -beta, -1, select(error >= beta, 1, error / beta));
}

Value huber(Lowerer& lowerer, Value x, Value target, int extra) {
  const Value delta = lowerer.operand(extra, x.dtype());
  const Value distance = abs(x - target);
  return select(distance < delta, 0.5 * square(distance), delta * (distance - 0.5 * delta));
}

Value huber_slope(Lowerer& lowerer, Value x, Value target, int extra) {
  const Value delta = lowerer.operand(extra, x.dtype());
  return clamp(x - target, -delta, delta);
}

// The optional weight comes just before `reduction`.
Value weighted(Lowerer& lowerer, Value value, int extra) {
  const Value weight = lowerer.operand(extra - 2, value.dtype());
  return weight ? value * weight : value;
}

// The floors on the logarithms and on the divisor are eager's.
Value cross_entropy(Lowerer& lowerer, Value x, Value target, int extra) {
  lowerer.check((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1));
  const Value miss = (target - 1) * maximum(log1p(-x), -100);
  return weighted(lowerer, miss - target * maximum(log(x), -100), extra);
}

Value cross_entropy_slope(Lowerer& lowerer, Value x, Value target, int extra) {
  return weighted(lowerer, (x - target) / maximum((1 - x) * x, double{1e-12F}), extra);
}

// (self) -> (output, buffer)
bool log_sigmoid(Lowerer& lowerer) {
  const View input = lowerer.tensor(0);
  lowerer.begin(input.sizes);
  const Value x = lowerer.load(input);
  const Value tail = exp(-abs(x));
  lowerer.store(lowerer.result(0), minimum(x, 0) - log1p(tail));
  lowerer.store(lowerer.result(1), tail);
  return true;
}

// (grad, self, buffer)
bool log_sigmoid_backward(Lowerer& lowerer) {
  const View result = lowerer.result();
  lowerer.begin(result.sizes);
  const DType dtype = math_dtype(result.dtype);
  const Value tail = lowerer.operand(2, dtype);
  const Value share = tail / (1 + tail);
  const Value slope = select(lowerer.operand(1, dtype) < 0, 1 - share, share);
  lowerer.store(result, slope * lowerer.operand(0, dtype));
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

// From the arguments (target, weight?, reduction, ignore_index), which start at `first`.
Label load_label(Lowerer& lowerer, int first, DType dtype) {
  const Value target =
      lowerer.load(lowerer.tensor(first).unsqueezed(dim_bit(kClassDim)), DType::Long);
  const Value counts = differs(target, lowerer.number(lowerer.quantity(first + 3), DType::Long));
  const Value index = select(counts, target, 0);
  const View weights = lowerer.tensor(first + 1);
  const Value weight =
      weights ? lowerer.gather(weights, 0, index).to(dtype) : lowerer.constant(1, dtype);
  return {counts, index, select(counts, weight, 0)};
}

// (self, target, weight?, reduction, ignore_index) -> (output, total_weight)
bool nll_loss(Lowerer& lowerer) {
  const View input = as_samples(lowerer.tensor(0));
  if (lowerer.tensor(2).rank() > 1) return false;
  // Eager gives a lone sample's weight as the total, whatever the reduction.
  const bool is_lone = lowerer.tensor(0).rank() == 1;
  int64_t reduction = lowerer.integer(3);
  if (is_lone && reduction == at::Reduction::None) reduction = at::Reduction::Sum;
  const DType dtype = math_dtype(input.dtype);
  begin_loss(lowerer, input.first_along(kClassDim).sizes, reduction);
  const Label label = load_label(lowerer, 1, dtype);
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

// (grad, self, target, weight?, reduction, ignore_index, total_weight)
bool nll_loss_backward(Lowerer& lowerer) {
  const View result = as_samples(lowerer.result());
  if (lowerer.tensor(3).rank() > 1) return false;
  const int64_t reduction = lowerer.integer(4);
  const DType dtype = math_dtype(result.dtype);
  // The check stands apart, so that the gradient may take the place of the scores in memory.
  lowerer.begin(result.first_along(kClassDim).sizes);
  const Value index = load_label(lowerer, 2, dtype).index;
  lowerer.check((index >= 0) & (index < lowerer.number(result.sizes[kClassDim], DType::Long)));
  lowerer.begin(result.sizes);
  const Label label = load_label(lowerer, 2, dtype);
  const View grads = lowerer.tensor(0);
  Value grad = lowerer.load(
      reduction == at::Reduction::None ? grads.unsqueezed(dim_bit(kClassDim)) : grads, dtype);
  if (reduction == at::Reduction::Mean) grad = grad / lowerer.operand(6, dtype);
  const Value at_label = select(label.counts, -grad * label.weight, 0);
  lowerer.store(result, select(equal(lowerer.index_along(kClassDim), label.index), at_label, 0));
  return true;
}

constexpr auto kLosses = std::to_array<Lowering>({
    {"mse_loss", elementwise_loss<squared, 2>},
    {"mse_loss_backward", elementwise_loss_backward<squared_slope, 3>},
    {"smooth_l1_loss", elementwise_loss<smooth_l1, 2>},
    {"smooth_l1_loss_backward", elementwise_loss_backward<smooth_l1_slope, 3>},
    {"huber_loss", elementwise_loss<huber, 2>},
    {"huber_loss_backward", elementwise_loss_backward<huber_slope, 3>},
    {"binary_cross_entropy", elementwise_loss<cross_entropy, 3>},
    {"binary_cross_entropy_backward", elementwise_loss_backward<cross_entropy_slope, 4>},
    {"log_sigmoid_forward", log_sigmoid},
    {"log_sigmoid_backward", log_sigmoid_backward},
    {"nll_loss_forward", nll_loss},
    {"nll_loss_backward", nll_loss_backward},
    {"nll_loss2d_forward", nll_loss},
    {"nll_loss2d_backward", nll_loss_backward},
});

}  // namespace

std::span<const Lowering> loss_operators() { return kLosses; }

}  // namespace kiln
