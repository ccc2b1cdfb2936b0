// Gives every buffer of a plan its place. Temporaries share an arena by their lifetimes.
#pragma once

#include <vector>

#include "compiler/passes.h"

namespace kiln {

// The part that no size bears on.
void find_lifetimes(const Graph& graph, const std::vector<bool>& kept, Plan& plan);
// The rest, which is never reused.
void place_buffers(const Graph& graph, const PlanOptions& options, Plan& plan);

}  // namespace kiln
