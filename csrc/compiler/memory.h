// Gives every buffer of a plan its place. Temporaries share an arena by their lifetimes.
#pragma once

#include <vector>

#include "compiler/passes.h"

namespace kiln {

// The part that does not depend on sizes.
void find_lifetimes(const Graph& graph, const std::vector<bool>& kept, Plan& plan);
// The part that depends on sizes, and so is redone for each plan.
void place_buffers(const Graph& graph, const PlanOptions& options, Plan& plan);

}  // namespace kiln
