// Adds a capture's nodes to the thread's trace, as if its function had been called.
#pragma once

#include <span>
#include <vector>

#include "capture/capture.h"
#include "record/tensor.h"

namespace kiln {

// The inputs are kiln tensors. Returns the results' storages.
std::vector<c10::Storage> splice(const Capture& capture, std::span<const at::Tensor> inputs,
                                 std::span<const int64_t> streams);

}  // namespace kiln
