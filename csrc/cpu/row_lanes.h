// Runs short rows at the full width of a vector, by giving each lane a row of its own.
#pragma once

#include "cpu/nest.h"

namespace kiln::cpu {

// Returns false, and runs nothing, unless that is the faster way. Only sizes and strides decide.
bool run_with_row_lanes(Nest& nest);

}  // namespace kiln::cpu
