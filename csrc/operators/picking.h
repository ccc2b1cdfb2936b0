// What gathers and scatters share: the elements that indices pick.
#pragma once

#include <optional>

#include "operators/tables.h"

namespace kiln {

// The call's "index" is nowhere larger than "self", except along "dim".
bool has_fitting_index(const ShapeCall& call);
// Of `self[indices]`, for contiguous tensors with the indices next to each other.
std::optional<Dims> picked_sizes(const ShapeCall& call);

// A vector of positions, lined up with dimension `dim` of `tensor`.
View along(const View& positions, size_t dim, const View& tensor);

// For Lowerer::gather() or scatter().
struct Picking {
  View first;
  Value offset;  // empty if there is no index
};

// `tensor[indices]`, in a piece of `rank` dimensions. Checks the bounds.
Picking pick(Lowerer& lowerer, const View& tensor, size_t rank);

}  // namespace kiln
