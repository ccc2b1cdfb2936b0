#pragma once

#include <ATen/core/TensorBody.h>

#include "graph/trace.h"

namespace kiln {

using Args = c10::ArrayRef<c10::IValue>;

// A tensor's metadata. The default stands for an undefined tensor.
struct Shape {
  Dims sizes;
  Dims strides;
  DType dtype = DType::Undefined;
  bool is_conj = false;
  bool is_neg = false;

  static Shape of(const at::Tensor& tensor);
  // What empty_like() gives.
  static Shape dense_like(const at::Tensor& tensor);
  // Borrows from the shape, and has no buffer.
  TensorView view() const { return {nullptr, dtype, sizes, strides, 0, is_conj, is_neg}; }
  bool operator==(const Shape&) const = default;
};

// The value of a 0-d CPU tensor.
c10::Scalar number_in(const at::Tensor& tensor);

}  // namespace kiln
