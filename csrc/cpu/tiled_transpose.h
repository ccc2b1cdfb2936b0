// Runs a pointwise kernel that transposes, in blocks that stay in the cache.
#pragma once

#include "cpu/nest.h"

namespace kiln::cpu {

// Returns false, and runs nothing, unless an access is dense along another loop than the inner one.
bool run_tiled_transpose(Nest& nest);

}  // namespace kiln::cpu
