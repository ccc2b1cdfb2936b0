// Finds the casts that a matmul can apply as it reads an operand, so that no cast copy is stored.
#pragma once

#include <vector>

#include "compiler/measures.h"
#include "graph/graph.h"

namespace kiln {

// For each buffer, the node that casts it from a view with the same layout, or -1. Such a buffer is
// read only as a matmul operand, and its source is not written before the last of those reads.
std::vector<int32_t> find_casts(const Graph& graph, Measures& measures,
                                const std::vector<bool>& live, const std::vector<bool>& kept,
                                const std::vector<bool>& is_channels_last);

}  // namespace kiln
