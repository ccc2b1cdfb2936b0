// Finds the results that only move elements, as a roll or a gather does, and that every reader can
// take from their source instead.
#pragma once

#include <optional>
#include <vector>

#include "compiler/measures.h"

namespace kiln {

// Where some loops stand in a tensor: at `starts[dim]`, and `steps[dim][loop]` further each turn.
struct Sight {
  Quantities starts;
  c10::SmallVector<Quantities, 4> steps;
};

// Of a view of a dense tensor, unless it crosses from one line of that tensor into the next.
std::optional<Sight> find_sight(const Quantities& sizes, const Quantities& strides, Quantity offset,
                                const Quantities& whole_sizes, const Quantities& whole_strides);

// For each buffer, the node that its readers compute it by, or -1. That node keeps its own pieces,
// whose stores are dead if no reader needs them.
std::vector<int32_t> find_inlined(const Graph& graph, Measures& measures,
                                  const std::vector<bool>& live, const std::vector<bool>& kept);

}  // namespace kiln
