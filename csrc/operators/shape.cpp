#include "operators/shape.h"

#include <ATen/ExpandUtils.h>

namespace kiln {

Shape Shape::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {Dims(tensor.sizes()), Dims(tensor.strides()), tensor.scalar_type(), tensor.is_conj(),
          tensor.is_neg()};
}

Shape Shape::dense_like(const at::Tensor& tensor) {
  Shape shape{Dims(tensor.sizes()), Dims(tensor.strides()), tensor.scalar_type()};
  if (!tensor.is_non_overlapping_and_dense()) {
    shape.strides = Dims(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
  }
  return shape;
}

}  // namespace kiln
