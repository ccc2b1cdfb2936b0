// The distributions that kernels draw from, computed without the compiler, so that the stream is
// the same whether or not a node is fused.
#pragma once

#include <ATen/core/stack.h>

#include "graph/graph.h"

namespace kiln {

// Fills the first of the operator's arguments.
using RandomFill = void (*)(const torch::jit::Stack& args, int64_t stream);

// Null for a node that ATen's own generator serves.
RandomFill find_random_fill(const Node& node);

}  // namespace kiln
