// Operators that join, pick, order or count elements.
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "compiler/lowering/lowering.h"
#include "record/shapes/shapes.h"

namespace kiln {
namespace {

bool is_index(const at::Tensor& tensor) {
  return tensor.scalar_type() == DType::Long || tensor.scalar_type() == DType::Int;
}

// Has elements, a dtype that every kernel takes, and the dimension at `dim_arg`.
bool is_plain_along(const ShapeCall& call, const at::Tensor& tensor, size_t dim_arg) {
  return tensor.numel() > 0 && is_lowerable(tensor.scalar_type()) &&
         is_dim_of(call.integer(dim_arg), tensor);
}

Dims sizes_with(const at::Tensor& tensor, int64_t dim, int64_t size) {
  Dims sizes(tensor.sizes());
  sizes[wrap_dim(dim, sizes.size())] = size;
  return sizes;
}

// (tensors, dim)
bool cat(ShapeCall& call) {
  const int64_t dim = call.integer(1);
  const at::Tensor* first = nullptr;
  DType dtype = DType::Bool;
  int64_t length = 0;
  bool is_channels_last = true;
  for (const c10::IValue& value : call.args[0].toListRef()) {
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

// (start, end, step, out)
bool arange(ShapeCall& call) {
  const at::Tensor& out = call.tensor(3);
  const bool are_whole = std::ranges::all_of(call.args.slice(0, 3), [](const c10::IValue& value) {
    // Far enough from 2^53 for the division below to be exact.
    return value.isInt() && value.toInt() > INT32_MIN && value.toInt() < INT32_MAX;
  });
  if (!are_whole || out.numel() != 0 || !(is_index(out) || is_real(out))) return false;
  const double steps =
      static_cast<double>(call.integer(1) - call.integer(0)) / static_cast<double>(call.integer(2));
  return std::isfinite(steps) && steps > 0 &&
         call.give(static_cast<int64_t>(std::ceil(steps)), out.scalar_type());
}

bool triangle(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  return input.dim() >= 2 && is_lowerable(input.scalar_type()) && call.give_like(input);
}

// (weight, indices, ...)
bool embedding(ShapeCall& call) {
  const at::Tensor& weight = call.tensor(0);
  if (weight.dim() != 2 || !is_real(weight) || !is_index(call.tensor(1))) return false;
  Dims sizes(call.tensor(1).sizes());
  sizes.push_back(weight.size(1));
  return call.give(sizes, weight.scalar_type());
}

// (grad, indices, num_weights, ...)
bool embedding_backward(ShapeCall& call) {
  const at::Tensor& grad = call.tensor(0);
  const at::Tensor& indices = call.tensor(1);
  return is_real(grad) && is_index(indices) && grad.dim() == indices.dim() + 1 &&
         grad.sizes().slice(0, indices.dim()) == indices.sizes() && call.integer(2) > 0 &&
         call.give({call.integer(2), grad.size(-1)}, grad.scalar_type());
}

// (self, dim, index)
bool index_select(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  const at::Tensor& index = call.tensor(2);
  return is_plain_along(call, input, 1) && is_index(index) && index.dim() == 1 &&
         call.give(sizes_with(input, call.integer(1), index.numel()), input.scalar_type());
}

// (self, dim, index, ...): the index is nowhere larger than self, except along dim.
bool has_fitting_index(const ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  const at::Tensor& index = call.tensor(2);
  return is_plain_along(call, input, 1) && index.scalar_type() == DType::Long &&
         index.dim() == input.dim() &&
         std::ranges::equal(sizes_with(index, call.integer(1), 0), input.sizes(),
                            std::less_equal());
}

bool gather(ShapeCall& call) {
  return has_fitting_index(call) && call.give(call.tensor(2).sizes(), call.tensor(0).scalar_type());
}

bool scatter(ShapeCall& call) {
  return has_fitting_index(call) &&
         matches(call.tensor(3), call.tensor(2).sizes(), call.tensor(0)) &&
         call.give_like(call.tensor(0));
}

// (self, indices): for contiguous tensors, with the indices next to each other.
bool index(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  const c10::ArrayRef<c10::IValue> indices = call.args[1].toListRef();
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

// (self, dim, dtype?)
bool cumsum(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  return is_plain_along(call, input, 1) && call.args[2].isNone() &&
         call.give(input.sizes(), is_real(input) ? input.scalar_type() : DType::Long);
}

// (self, k, dim, largest, sorted)
bool topk(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  const int64_t count = call.integer(1);
  if (!is_real(input) || !is_plain_along(call, input, 2) || count < 0 ||
      count > input.size(call.integer(2))) {
    return false;
  }
  const Dims sizes = sizes_with(input, call.integer(2), count);
  return call.give(sizes, input.scalar_type()) && call.give(sizes, DType::Long);
}

// (self, stable?, dim, descending)
bool sort(ShapeCall& call) {
  const at::Tensor& input = call.tensor(0);
  return is_plain_along(call, input, 2) && input.is_contiguous() && call.give_like(input) &&
         call.give(input.sizes(), DType::Long);
}

// (elements, test_elements, ...)
bool isin(ShapeCall& call) {
  return is_index(call.tensor(0)) && is_index(call.tensor(1)) &&
         call.give(call.tensor(0).sizes(), DType::Bool);
}

bool assertion(ShapeCall& call) { return call.tensor(0).numel() == 1; }

constexpr auto kIndexingRules = std::to_array<NamedRule>({
    {"cat", cat},
    {"arange.start_out", arange},
    {"tril", triangle},
    {"triu", triangle},
    {"embedding", embedding},
    {"embedding_dense_backward", embedding_backward},
    {"index_select", index_select},
    {"gather", gather},
    {"scatter.src", scatter},
    {"index.Tensor", index},
    {"cumsum", cumsum},
    {"topk", topk},
    {"sort.stable", sort},
    {"isin.Tensor_Tensor", isin},
    {"_assert_async", assertion},
    {"_assert_async.msg", assertion},
});

}  // namespace

std::span<const NamedRule> indexing_rules() { return kIndexingRules; }

}  // namespace kiln
