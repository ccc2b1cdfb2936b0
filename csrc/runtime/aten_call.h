// Runs one node through ATen's kernel, on the buffers' own bytes.
#pragma once

#include "runtime/job.h"

namespace kiln {

// The 0-d tensor that a host scalar or a wrapped number arrived as.
at::Tensor scalar_argument(const Arg& arg, const c10::IValue& value);

// Must be called within a NativeScope. A buffer that has no memory yet gets it here.
void call_aten(Frame& frame, int32_t node);

// ATen's kernels on an accelerator run even after a check has failed, and then read garbage. Most
// only produce more of it. These could fault, raise, or overwrite a tensor that has to survive.
bool needs_checked_inputs(const Graph& graph, const Node& node);

}  // namespace kiln
