// Operators that move elements or depend on an element's position.
#include <array>
#include <ranges>

#include "compiler/lowering/lowering.h"

namespace kiln {
namespace {

// (tensors, dim): a copy into each range of the result, which fuses with that part's producer.
bool cat(Lowerer& lowerer) {
  View range = lowerer.result();
  const size_t dim = wrap_dim(lowerer.integer(1), range.rank());
  for (const View& part : lowerer.tensors(0)) {
    if (element_count(part.sizes) == 0) continue;
    range.sizes[dim] = part.sizes[dim];
    lowerer.begin(range.sizes);
    lowerer.store(range, lowerer.load(part));
    range.extra_bytes += part.sizes[dim] * range.strides[dim] * item_bytes(range.dtype);
  }
  return true;
}

// (start, end, step, out)
bool arange(Lowerer& lowerer) {
  const View result = lowerer.result();
  if (result.rank() != 1) return false;
  lowerer.begin(result.sizes);
  const DType dtype = c10::isFloatingType(result.dtype) ? DType::Double : DType::Long;
  const Value start = lowerer.operand(0, dtype);
  const Value step = lowerer.operand(2, dtype);
  lowerer.store(result, start + step * lowerer.index_along(0).to(dtype));
  return true;
}

// (self, diagonal)
template <bool kIsLower>
bool triangle(Lowerer& lowerer) {
  const View input = lowerer.tensor(0);
  lowerer.begin(input.sizes);
  Quantities strides(input.rank() - 2);
  strides.append({-1, 1});
  const Value band = lowerer.index(strides);
  const Value diagonal = lowerer.number(lowerer.quantity(1), DType::Long);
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

// (weight, indices, ...)
bool embedding(Lowerer& lowerer) {
  const View indices = lowerer.tensor(1);
  return store_gathered(lowerer, lowerer.tensor(0), 0, indices.unsqueezed(dim_bit(indices.rank())));
}

// (grad, indices, row_count, padding_index, scale_by_frequency)
bool embedding_backward(Lowerer& lowerer) {
  const View grad = lowerer.tensor(0);
  const View indices = lowerer.tensor(1);
  const View result = lowerer.result();
  Quantities sizes = indices.sizes;
  sizes.push_back(result.sizes[1]);
  if (grad.dtype != DType::Float || !suits_routine(grad) || !suits_routine(result) ||
      indices.dtype != DType::Long || lowerer.flag(4) || grad.sizes != sizes) {
    return false;
  }
  lowerer.begin_routine({.kind = Routine::Kind::SumRows,
                         .arrays = {lowerer.array(grad), lowerer.array(indices),
                                    lowerer.array(result, /*is_written=*/true)}});
  lowerer.number(lowerer.quantity(3), DType::Long);
  return true;
}

// (self, dim, index)
bool index_select(Lowerer& lowerer) {
  const View source = lowerer.tensor(0);
  if (source.rank() == 0) return false;
  const size_t dim = wrap_dim(lowerer.integer(1), source.rank());
  const DimMask trailing = first_dims(source.rank() - dim - 1) << 1U;
  return store_gathered(lowerer, source, dim, lowerer.tensor(2).unsqueezed(trailing));
}

// (self, dim, index, sparse_grad)
bool gather(Lowerer& lowerer) {
  View source = lowerer.tensor(0);
  const View positions = lowerer.tensor(2);
  if (source.rank() == 0 || source.rank() != positions.rank()) return false;
  const size_t dim = wrap_dim(lowerer.integer(1), source.rank());
  const Quantity length = source.sizes[dim];
  source.sizes = positions.sizes;
  source.sizes[dim] = length;
  return store_gathered(lowerer, source, dim, positions);
}

// (self, indices). The indices' broadcast sizes replace the dimensions that they index if those are
// neighbours, and otherwise come first.
bool index(Lowerer& lowerer) {
  const View source = lowerer.tensor(0);
  const View result = lowerer.result();
  const std::vector<View> indices = lowerer.tensors(1);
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

// (condition, message?)
bool assertion(Lowerer& lowerer) {
  lowerer.begin({});
  lowerer.check(lowerer.operand(0, DType::Bool));
  return true;
}

constexpr auto kIndexing = std::to_array<Lowering>({
    {"cat", cat},
    {"arange.start_out", arange},
    {"tril", triangle<true>},
    {"triu", triangle<false>},
    {"embedding", embedding},
    {"embedding_dense_backward", embedding_backward},
    {"index_select", index_select},
    {"gather", gather},
    {"index.Tensor", index},
    {"_assert_async", assertion},
    {"_assert_async.msg", assertion},
});

}  // namespace

std::span<const Lowering> indexing_operators() { return kIndexing; }

}  // namespace kiln
