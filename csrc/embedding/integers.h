// From the tensors of a batch's ids and offsets to their numbers.
#pragma once

#include <ATen/core/TensorBody.h>

#include "embedding/batch.h"

namespace kiln::embedding {

// Throws unless the tensor can be a batch's. The result is contiguous.
at::Tensor checked_integers(const at::Tensor& tensor, const char* name);

// Of a checked tensor, which must outlive the result.
Integers as_integers(const at::Tensor& tensor);

}  // namespace kiln::embedding
