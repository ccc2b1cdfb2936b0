// KILN_VERIFY=1: checks a plan against its graph, independently of the passes that made it.
#pragma once

#include <span>

#include "compiler/plan.h"

namespace kiln {

// Raises unless every read has a writer, every kept result is written, no live buffers overlap, and
// every access lies inside its buffer at these offsets. A gather's own index is checked as it runs.
void verify_plan(const Graph& graph, std::span<const int64_t> byte_offsets,
                 const std::vector<bool>& kept, const Plan& plan);

}  // namespace kiln
