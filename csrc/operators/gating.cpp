// The gated linear unit: the first half of a dimension, times the sigmoid of the second.
#include <array>
#include <optional>

#include "operators/tables.h"

namespace kiln {
namespace {

std::optional<Dims> gated_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const int64_t dim = call.integer("dim");
  if (!is_real(input) || !is_plain_along(call, input) || input.size(dim) % 2 != 0 ||
      input.strides() != IntArrayRef(row_major_strides(input.sizes()))) {
    return std::nullopt;
  }
  return sizes_with(input, dim, input.size(dim) / 2);
}

View half_of(const Lowerer& lowerer, View view, int64_t which) {
  const size_t dim = wrap_dim(lowerer.integer("dim"), view.rank());
  view.sizes[dim] = view.sizes[dim] / 2;
  view.extra_bytes += which * view.sizes[dim] * view.strides[dim] * item_bytes(view.dtype);
  return view;
}

bool glu_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = gated_sizes(call);
  return sizes && call.give(*sizes, call.tensor("self").scalar_type());
}

bool lower_glu(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  lowerer.begin(lowerer.result().sizes);
  const Value x = lowerer.load(half_of(lowerer, input, 0));
  lowerer.store(lowerer.result(), x * sigmoid(lowerer.load(half_of(lowerer, input, 1))));
  return true;
}

bool glu_backward_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = gated_sizes(call);
  const at::Tensor& input = call.tensor("self");
  return sizes && matches(call.tensor("grad_output"), *sizes, input) && call.give_like(input);
}

bool lower_glu_backward(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  const View first = half_of(lowerer, input, 0);
  lowerer.begin(first.sizes);
  const Value x = lowerer.load(first);
  const Value gate = sigmoid(lowerer.load(half_of(lowerer, input, 1))).rounded_to(input.dtype);
  const Value grad = lowerer.operand("grad_output", x.dtype());
  lowerer.store(half_of(lowerer, lowerer.result(), 0), gate * grad);
  lowerer.store(half_of(lowerer, lowerer.result(), 1), (1 - gate) * gate * x * grad);
  return true;
}

constexpr auto kGatings = std::to_array<Entry>({
    {"glu", glu_rule, lower_glu},
    {"glu_backward", glu_backward_rule, lower_glu_backward},
});

}  // namespace

std::span<const Entry> gating_operators() { return kGatings; }

}  // namespace kiln
