// Operators that move elements or depend on an element's position.
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "operators/tables.h"

namespace kiln {
namespace {

bool cat_rule(ShapeCall& call) {
  const int64_t dim = call.integer("dim");
  const at::Tensor* first = nullptr;
  DType dtype = DType::Bool;
  int64_t length = 0;
  bool is_channels_last = true;
  for (const c10::IValue& value : call.value("tensors").toListRef()) {
    const at::Tensor& part = value.toTensor();
    if (!is_lowerable(part.scalar_type()) || part.dim() > 4) return false;
    dtype = c10::promoteTypes(dtype, part.scalar_type());
    is_channels_last &= part.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
    // An empty vector goes with any sizes; key/value caches start as one.
    if (part.dim() == 1 && part.numel() == 0) continue;
    if (first == nullptr) first = &part;
    if (!is_dim_of(dim, part) || part.dim() != first->dim() ||
        sizes_with(part, dim, 0) != sizes_with(*first, dim, 0)) {
      return false;
    }
    length += part.size(dim);
  }
  return first != nullptr && call.give(sizes_with(*first, dim, length), dtype,
                                       is_channels_last ? at::MemoryFormat::ChannelsLast
                                                        : at::MemoryFormat::Contiguous);
}

// A copy into each range of the result, which fuses with that part's producer.
bool lower_cat(Lowerer& lowerer) {
  View range = lowerer.result();
  const size_t dim = wrap_dim(lowerer.integer("dim"), range.rank());
  for (const View& part : lowerer.tensors("tensors")) {
    if (element_count(part.sizes) == 0) continue;
    range.sizes[dim] = part.sizes[dim];
    lowerer.begin(range.sizes);
    lowerer.store(range, lowerer.load(part));
    range.extra_bytes += part.sizes[dim] * range.strides[dim] * item_bytes(range.dtype);
  }
  return true;
}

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

bool store_gathered(Lowerer& lowerer, const View& source, size_t dim, const View& positions) {
  const View result = lowerer.result();
  lowerer.begin(result.sizes);
  lowerer.store(result, lowerer.gather(source, dim, lowerer.load(positions)));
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
  return store_gathered(lowerer, lowerer.tensor("weight"), 0,
                        indices.unsqueezed(dim_bit(indices.rank())));
}

bool embedding_backward_rule(ShapeCall& call) {
  const at::Tensor& grad = call.tensor("grad_output");
  const at::Tensor& indices = call.tensor("indices");
  return is_real(grad) && is_index(indices) && grad.dim() == indices.dim() + 1 &&
         grad.sizes().slice(0, indices.dim()) == indices.sizes() &&
         call.integer("num_weights") > 0 &&
         call.give({call.integer("num_weights"), grad.size(-1)}, grad.scalar_type());
}

bool lower_embedding_backward(Lowerer& lowerer) {
  const View grad = lowerer.tensor("grad_output");
  const View indices = lowerer.tensor("indices");
  const View result = lowerer.result();
  Quantities sizes = indices.sizes;
  sizes.push_back(result.sizes[1]);
  if (grad.dtype != DType::Float || !suits_routine(grad) || !suits_routine(result) ||
      indices.dtype != DType::Long || lowerer.flag("scale_grad_by_freq") || grad.sizes != sizes) {
    return false;
  }
  lowerer.begin_routine({.kind = Routine::Kind::SumRows,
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

bool lower_index_select(Lowerer& lowerer) {
  const View source = lowerer.tensor("self");
  if (source.rank() == 0) return false;
  const size_t dim = wrap_dim(lowerer.integer("dim"), source.rank());
  const DimMask trailing = first_dims(source.rank() - dim - 1) << 1U;
  return store_gathered(lowerer, source, dim, lowerer.tensor("index").unsqueezed(trailing));
}

// The index is nowhere larger than self, except along dim.
bool has_fitting_index(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const at::Tensor& index = call.tensor("index");
  return is_plain_along(call, input) && index.scalar_type() == DType::Long &&
         index.dim() == input.dim() &&
         std::ranges::equal(sizes_with(index, call.integer("dim"), 0), input.sizes(),
                            std::less_equal());
}

bool gather_rule(ShapeCall& call) {
  return has_fitting_index(call) &&
         call.give(call.tensor("index").sizes(), call.tensor("self").scalar_type());
}

bool lower_gather(Lowerer& lowerer) {
  View source = lowerer.tensor("self");
  const View positions = lowerer.tensor("index");
  if (source.rank() == 0 || source.rank() != positions.rank()) return false;
  const size_t dim = wrap_dim(lowerer.integer("dim"), source.rank());
  const Quantity length = source.sizes[dim];
  source.sizes = positions.sizes;
  source.sizes[dim] = length;
  return store_gathered(lowerer, source, dim, positions);
}

bool scatter_rule(ShapeCall& call) {
  return has_fitting_index(call) &&
         matches(call.tensor("src"), call.tensor("index").sizes(), call.tensor("self")) &&
         call.give_like(call.tensor("self"));
}

// For contiguous tensors, with the indices next to each other.
bool index_rule(ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const c10::ArrayRef<c10::IValue> indices = call.value("indices").toListRef();
  const auto is_present = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined();
  };
  const auto* first = std::ranges::find_if(indices, is_present);
  if (!input.is_contiguous() || input.numel() == 0 || !is_lowerable(input.scalar_type()) ||
      first == indices.end() || indices.size() > input.sizes().size()) {
    return false;
  }
  at::DimVector picked;
  for (const c10::IValue& value : std::span(first, indices.end())) {
    if (!is_present(value)) return false;
    const at::Tensor& tensor = value.toTensor();
    if (!is_index(tensor) || !tensor.is_contiguous() ||
        !at::are_expandable(picked, tensor.sizes())) {
      return false;
    }
    picked = at::infer_size_dimvector(picked, tensor.sizes());
  }
  Dims sizes(input.sizes().slice(0, first - indices.begin()));
  sizes.append(picked.begin(), picked.end());
  sizes.append(input.sizes().begin() + indices.size(), input.sizes().end());
  return call.give(sizes, input.scalar_type());
}

// The indices' broadcast sizes replace the dimensions that they index if those are
// neighbours, and otherwise come first.
bool lower_index(Lowerer& lowerer) {
  const View source = lowerer.tensor("self");
  const View result = lowerer.result();
  const std::vector<View> indices = lowerer.tensors("indices");
  Dims indexed;
  for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
    if (indices[dim]) indexed.push_back(dim);
  }
  if (indexed.empty()) return false;
  const bool are_neighbours = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const size_t before = are_neighbours ? indexed.front() : 0;
  const size_t after = source.rank() - indexed.size() - before;

  lowerer.begin(result.sizes);
  View rest = source;
  Value offset;
  for (const int64_t dim : std::views::reverse(indexed)) {
    const View& given = indices[dim];
    const Value position =
        lowerer.load(given.unsqueezed(first_dims(after) << given.rank()), DType::Long);
    const Value size = lowerer.number(source.sizes[dim], DType::Long);
    const Value part =
        lowerer.checked_offset(source, dim, select(position < 0, position + size, position));
    offset = offset ? offset + part : part;
    rest.sizes.erase(rest.sizes.begin() + dim);
    rest.strides.erase(rest.strides.begin() + dim);
  }
  const DimMask picked = first_dims(result.rank() - rest.rank()) << before;
  lowerer.store(result, lowerer.gather(rest.unsqueezed(picked), offset));
  return true;
}

bool assertion_rule(ShapeCall& call) { return call.tensor("self").numel() == 1; }

bool lower_assertion(Lowerer& lowerer) {
  lowerer.begin({});
  lowerer.check(lowerer.operand("self", DType::Bool));
  return true;
}

constexpr auto kIndexing = std::to_array<Entry>({
    {"cat", cat_rule, lower_cat},
    {"arange.start_out", arange_rule, lower_arange},
    {"tril", triangle_rule, lower_triangle<true>},
    {"triu", triangle_rule, lower_triangle<false>},
    {"embedding", embedding_rule, lower_embedding, CanFail | RecordWhole},
    {"embedding_dense_backward", embedding_backward_rule, lower_embedding_backward, CanFail},
    {"index_select", index_select_rule, lower_index_select, CanFail},
    {"gather", gather_rule, lower_gather, CanFail},
    {"scatter.src", scatter_rule, nullptr, CanFail},
    {"index.Tensor", index_rule, lower_index, CanFail | Indexes},
    {"_assert_async", assertion_rule, lower_assertion, CanFail},
    {"_assert_async.msg", assertion_rule, lower_assertion, CanFail},
});

}  // namespace

std::span<const Entry> indexing_operators() { return kIndexing; }

}  // namespace kiln
