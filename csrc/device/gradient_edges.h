// Separates a traced function's autograd graph from the program's.
#pragma once

#include <ATen/core/TensorBody.h>

#include <span>

namespace kiln {

// In the history of `outputs`, sends the gradient of each of `outside` to its own one of `leaves`
// instead. A backward pass then runs none of the program's nodes or hooks. Raises if the history
// would still reach a node that is older than `first_node`, a sequence number, or a real leaf.
void redirect_gradients(std::span<const at::Tensor> outputs, std::span<const at::Tensor> outside,
                        std::span<const at::Tensor> leaves, uint64_t first_node);

}  // namespace kiln
