// Sparse and nested tensors, which are made of ordinary ones.
#pragma once

#include <c10/util/FunctionRef.h>

#include "record/tensor.h"

namespace kiln {

inline bool is_compound(const at::Tensor& tensor) {
  return tensor.layout() != at::kStrided || tensor.is_nested();
}

// The same tensor, made of change(part) for each of its parts and on their device.
at::Tensor map_parts(const at::Tensor& compound,
                     c10::function_ref<at::Tensor(const at::Tensor&)> change);

// Makes `compound` consist of the parts of `source`, which a kernel may have replaced.
void take_parts(const at::Tensor& compound, const at::Tensor& source);

}  // namespace kiln
