// Runs one node through ATen's kernel, on the buffers' own bytes.
#pragma once

#include "runtime/job.h"

namespace kiln {

// Must be called within a NativeScope. A buffer that has no memory yet gets it here.
void call_aten(Frame& frame, int32_t node);

}  // namespace kiln
