// Finds what must run and what must be stored, by walking back from the kept buffers.
#pragma once

#include <vector>

#include "compiler/fusion.h"

namespace kiln {

// The nodes that a kept buffer depends on, and those that can fail.
std::vector<bool> live_nodes(const Graph& graph, const Measures& measures,
                             const std::vector<bool>& kept);

// After fusion: removes the stores that no later step reads, and the groups that this empties.
void remove_dead_stores(const Graph& graph, const Measures& measures, const std::vector<bool>& kept,
                        std::vector<Work>& work);

}  // namespace kiln
