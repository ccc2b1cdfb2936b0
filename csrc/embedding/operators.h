// The operators of the namespace kiln_embedding. torch_kiln/embeddings/_operators.py adds their
// shapes, gradients and order.
#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>

namespace kiln::embedding {

class Tables;

// A tensor that names the tables to the operators, and keeps them alive. A graph takes it as an
// input like any other, so no compiler looks at the state behind it.
at::Tensor make_handle(std::shared_ptr<Tables> tables);

void register_operators();

}  // namespace kiln::embedding
