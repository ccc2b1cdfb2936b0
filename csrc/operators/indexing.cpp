// Operators that pick elements by index, or that depend on an element's position.
#include <algorithm>
#include <array>
#include <cmath>

#include "operators/picking.h"

namespace kiln {
namespace {

bool arange_rule(ShapeCall& call) {
  const at::Tensor& out = call.tensor("out");
  const bool are_whole = std::ranges::all_of(call.args.slice(0, 3), [](const c10::IValue& value) {
    // Far enough from 2^53 for the division below to be exact.
    return value.isInt() && value.toInt() > INT32_MIN && value.toInt() < INT32_MAX;
  });
  if (!are_whole || out.numel() != 0 || !(is_index(out) || is_real(out))) return false;
  const double steps = static_cast<double>(call.integer("end") - call.integer("start")) /
                       static_cast<double>(call.integer("step"));
  return std::isfinite(steps) && steps > 0 &&
         call.give(static_cast<int64_t>(std::ceil(steps)), out.scalar_type());
}

bool lower_arange(Lowerer& lowerer) {
  const View result = lowerer.result();
  if (result.rank() != 1) return false;
  lowerer.begin(result.sizes);
  const DType dtype = c10::isFloatingType(result.dtype) ? DType::Double : DType::Long;
  const Value start = lowerer.operand("start", dtype);
  const Value step = lowerer.operand("step", dtype);
  lowerer.store(result, start + step * lowerer.index_along(0).to(dtype));
  return true;
}

bool triangle_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  return input.dim() >= 2 && is_lowerable(input.scalar_type()) && call.give_like(input);
}

template <bool kIsLower>
bool lower_triangle(Lowerer& lowerer) {
  const View input = lowerer.tensor("self");
  lowerer.begin(input.sizes);
  Quantities strides(input.rank() - 2);
  strides.append({-1, 1});
  const Value band = lowerer.index(strides);
  const Value diagonal = lowerer.number(lowerer.quantity("diagonal"), DType::Long);
  const Value x = lowerer.load(input);
  lowerer.store(lowerer.result(), select(kIsLower ? band <= diagonal : band >= diagonal, x, 0));
  return true;
}

bool embedding_rule(ShapeCall& call) {
  const at::Tensor& weight = call.tensor("weight");
  if (weight.dim() != 2 || !is_real(weight) || !is_index(call.tensor("indices"))) return false;
  Dims sizes(call.tensor("indices").sizes());
  sizes.push_back(weight.size(1));
  return call.give(sizes, weight.scalar_type());
}

bool lower_embedding(Lowerer& lowerer) {
  const View indices = lowerer.tensor("indices");
  lowerer.begin(lowerer.result().sizes);
  const Value row = lowerer.load(indices.unsqueezed(dim_bit(indices.rank())));
  lowerer.store(lowerer.result(), lowerer.gather(lowerer.tensor("weight"), 0, row));
  return true;
}

bool embedding_backward_rule(ShapeCall& call) {
  const at::Tensor& grad = call.tensor("grad_output");
  const at::Tensor& indices = call.tensor("indices");
  return is_real(grad) && is_index(indices) && grad.dim() == indices.dim() + 1 &&
         grad.sizes().slice(0, indices.dim()) == indices.sizes() &&
         call.integer("num_weights") > 0 &&
         call.give({call.integer("num_weights"), grad.size(-1)}, grad.scalar_type());
}

// The rows that are skipped add zeros to the first.
void scatter_rows(Lowerer& lowerer, const View& grad, const View& indices, const View& result) {
  lowerer.begin(result.sizes);
  lowerer.store(result, lowerer.constant(0, result.dtype));
  lowerer.begin(grad.sizes);
  lowerer.follow_checks();
  const Value row = lowerer.load(indices.unsqueezed(dim_bit(indices.rank())));
  const Value counts = (row >= 0) & (row < lowerer.number(result.sizes[0], DType::Long)) &
                       ~equal(row, lowerer.number(lowerer.quantity("padding_idx"), DType::Long));
  const Value offset = select(counts, row, 0) * lowerer.number(result.strides[0], DType::Long);
  lowerer.scatter(Prim::ScatterAdd, result.first_along(0), offset,
                  select(counts, lowerer.load(grad), 0));
}

bool lower_embedding_backward(Lowerer& lowerer) {
  const View grad = lowerer.tensor("grad_output");
  const View indices = lowerer.tensor("indices");
  const View result = lowerer.result();
  Quantities sizes = indices.sizes;
  sizes.push_back(result.sizes[1]);
  if (grad.dtype != DType::Float || !suits_handwritten(grad) || !suits_handwritten(result) ||
      indices.dtype != DType::Long || lowerer.flag("scale_grad_by_freq") || grad.sizes != sizes) {
    return false;
  }
  if (!lowerer.traits().has_handwritten_kernels) {
    scatter_rows(lowerer, grad, indices, result);
    return true;
  }
  lowerer.begin_handwritten({.kind = Handwritten::Kind::SumRows,
                             .arrays = {lowerer.array(grad), lowerer.array(indices),
                                        lowerer.array(result, /*is_written=*/true)}});
  lowerer.number(lowerer.quantity("padding_idx"), DType::Long);
  return true;
}

bool index_select_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const at::Tensor& index = call.tensor("index");
  return is_plain_along(call, input) && is_index(index) && index.dim() == 1 &&
         call.give(sizes_with(input, call.integer("dim"), index.numel()), input.scalar_type());
}

Value selected_element(Lowerer& lowerer) {
  const View source = lowerer.tensor("self");
  if (source.rank() == 0) return {};
  const size_t dim = wrap_dim(lowerer.integer("dim"), source.rank());
  return lowerer.gather(source, dim, lowerer.load(along(lowerer.tensor("index"), dim, source)));
}

bool gather_rule(ShapeCall& call) {
  return has_fitting_index(call) &&
         call.give(call.tensor("index").sizes(), call.tensor("self").scalar_type());
}

Value gathered_element(Lowerer& lowerer) {
  View source = lowerer.tensor("self");
  const View positions = lowerer.tensor("index");
  if (source.rank() == 0 || source.rank() != positions.rank()) return {};
  const size_t dim = wrap_dim(lowerer.integer("dim"), source.rank());
  const Quantity length = source.sizes[dim];
  source.sizes = positions.sizes;
  source.sizes[dim] = length;
  return lowerer.gather(source, dim, lowerer.load(positions));
}

bool index_rule(ShapeCall& call) {
  const std::optional<Dims> sizes = picked_sizes(call);
  return sizes && call.give(*sizes, call.tensor("self").scalar_type());
}

Value indexed_element(Lowerer& lowerer) {
  const Picking picking = pick(lowerer, lowerer.tensor("self"), lowerer.result().rank());
  return picking.offset ? lowerer.gather(picking.first, picking.offset) : Value();
}

bool assertion_rule(ShapeCall& call) { return call.tensor("self").numel() == 1; }

bool lower_assertion(Lowerer& lowerer) {
  lowerer.begin({});
  lowerer.check(lowerer.operand("self", DType::Bool));
  return true;
}

constexpr auto kIndexing = std::to_array<Entry>({
    {"arange.start_out", arange_rule, lower_arange},
    {"tril", triangle_rule, lower_triangle<true>},
    {"triu", triangle_rule, lower_triangle<false>},
    {"embedding", embedding_rule, lower_embedding, CanFail | RecordWhole},
    {"embedding_dense_backward", embedding_backward_rule, lower_embedding_backward, CanFail},
    moving<selected_element>("index_select", index_select_rule, CanFail),
    moving<gathered_element>("gather", gather_rule, CanFail),
    moving<indexed_element>("index.Tensor", index_rule, CanFail | Indexes),
    {"_assert_async", assertion_rule, lower_assertion, CanFail},
    {"_assert_async.msg", assertion_rule, lower_assertion, CanFail},
});

}  // namespace

std::span<const Entry> indexing_operators() { return kIndexing; }

}  // namespace kiln
