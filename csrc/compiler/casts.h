// Finds the casts that products can do as they read a factor, so that no copy of it is stored.
#pragma once

#include <vector>

#include "compiler/measures.h"
#include "graph/graph.h"

namespace kiln {

// For each buffer, the node that casts it from a view with the same layout, or -1. Only factors of
// products read such a buffer, and its source stays as it is until the last of them has.
std::vector<int32_t> find_casts(const Graph& graph, Measures& measures,
                                const std::vector<bool>& live, const std::vector<bool>& kept,
                                const std::vector<bool>& is_channels_last);

}  // namespace kiln
