// Finds the results that only move elements, as a roll or a gather does, and that every reader can
// take from their source instead.
#pragma once

#include <optional>
#include <vector>

#include "compiler/measures.h"

namespace kiln {

// Maps loops onto a tensor: they start at `starts[dim]` and advance by `steps[dim][loop]` in each
// iteration.
struct Sight {
  Quantities starts;
  c10::SmallVector<Quantities, 4> steps;
};

// The mapping for a view of a dense tensor, or nothing if the view wraps around a dimension.
std::optional<Sight> find_sight(const Quantities& sizes, const Quantities& strides, Quantity offset,
                                const Quantities& whole_sizes, const Quantities& whole_strides);

// For each buffer, the node that is inlined into its readers, or -1. That node keeps its own
// pieces, whose stores are dead if no reader needs them.
std::vector<int32_t> find_inlined(const Graph& graph, Measures& measures,
                                  const std::vector<bool>& live, const std::vector<bool>& kept);

}  // namespace kiln
