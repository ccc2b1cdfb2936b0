// Runs ATen's operators on the GPU, or through copies on the host where that is the only safe way.
#pragma once

#include <ATen/core/stack.h>

#include "graph/operator.h"

namespace kiln::cuda {

void call_on(c10::Device device, const c10::OperatorHandle& op, torch::jit::Stack& stack);

// Whether it is known never to wait for the device, or to leave it.
bool suits_graph(const Operator& op);

}  // namespace kiln::cuda
