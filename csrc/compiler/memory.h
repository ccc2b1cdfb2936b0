// Gives every buffer of a plan its place. Temporaries share an arena by their lifetimes.
#pragma once

#include <vector>

#include "compiler/plan.h"

namespace kiln {

void plan_memory(const Graph& graph, const std::vector<bool>& kept, int64_t guard_bytes,
                 Plan& plan);

}  // namespace kiln
