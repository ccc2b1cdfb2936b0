#include "operators/picking.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <ranges>

namespace kiln {

bool has_fitting_index(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const at::Tensor& index = call.tensor("index");
  return is_plain_along(call, input) && index.scalar_type() == DType::Long &&
         index.dim() == input.dim() &&
         std::ranges::equal(sizes_with(index, call.integer("dim"), 0), input.sizes(),
                            std::less_equal());
}

std::optional<Dims> picked_sizes(const ShapeCall& call) {
  const at::Tensor& input = call.tensor("self");
  const c10::ArrayRef<c10::IValue> indices = call.value("indices").toListRef();
  const auto is_present = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined();
  };
  const auto* first = std::ranges::find_if(indices, is_present);
  if (!input.is_contiguous() || input.numel() == 0 || !is_lowerable(input.scalar_type()) ||
      first == indices.end() || indices.size() > input.sizes().size()) {
    return std::nullopt;
  }
  at::DimVector picked;
  for (const c10::IValue& value : std::span(first, indices.end())) {
    if (!is_present(value)) return std::nullopt;
    const at::Tensor& tensor = value.toTensor();
    if (!is_index(tensor) || !tensor.is_contiguous() ||
        !at::are_expandable(picked, tensor.sizes())) {
      return std::nullopt;
    }
    picked = at::infer_size_dimvector(picked, tensor.sizes());
  }
  Dims sizes(input.sizes().slice(0, first - indices.begin()));
  sizes.append(picked.begin(), picked.end());
  sizes.append(input.sizes().begin() + indices.size(), input.sizes().end());
  return sizes;
}

View along(const View& positions, size_t dim, const View& tensor) {
  return positions.unsqueezed(first_dims(tensor.rank() - dim - 1) << 1U);
}

// The indices' broadcast sizes replace the dimensions that they index if those are
// neighbours, and otherwise come first.
Picking pick(Lowerer& lowerer, const View& tensor, size_t rank) {
  const std::vector<View> indices = lowerer.tensors("indices");
  Dims indexed;
  for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
    if (indices[dim]) indexed.push_back(dim);
  }
  if (indexed.empty()) return {};
  const bool are_neighbours = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const size_t before = are_neighbours ? indexed.front() : 0;
  const size_t after = tensor.rank() - indexed.size() - before;

  View rest = tensor;
  Value offset;
  for (const int64_t dim : std::views::reverse(indexed)) {
    const View& given = indices[dim];
    const Value position =
        lowerer.load(given.unsqueezed(first_dims(after) << given.rank()), DType::Long);
    const Value size = lowerer.number(tensor.sizes[dim], DType::Long);
    const Value part =
        lowerer.checked_offset(tensor, dim, select(position < 0, position + size, position));
    offset = offset ? offset + part : part;
    rest.sizes.erase(rest.sizes.begin() + dim);
    rest.strides.erase(rest.strides.begin() + dim);
  }
  const DimMask picked = first_dims(rank - rest.rank()) << before;
  return {rest.unsqueezed(picked), offset};
}

}  // namespace kiln
