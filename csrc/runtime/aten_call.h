// Runs one node through ATen's kernel, on the buffers' own bytes.
#pragma once

#include "runtime/job.h"

namespace kiln {

// The 0-d tensor that a host scalar or a wrapped number arrived as.
at::Tensor scalar_argument(const Arg& arg, const c10::IValue& value);

// Must be called within a NativeScope. A buffer that has no memory yet gets it here.
void call_aten(Frame& frame, int32_t node);

}  // namespace kiln
