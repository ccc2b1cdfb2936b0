// Convolutions are fastest with the channels innermost. The user cannot see a temporary's strides,
// so those between convolutions are laid out that way, and nothing is reordered between layers.
#pragma once

#include <vector>

namespace kiln {

class Measures;
struct Graph;

// For each buffer, whether its operands take channels_last_strides() in place of their own.
std::vector<bool> choose_channels_last(const Graph& graph, Measures& measures,
                                       const std::vector<bool>& live,
                                       const std::vector<bool>& kept);

}  // namespace kiln
