#include "operators/shape.h"

#include <ATen/ExpandUtils.h>

#include "runtime/native.h"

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

c10::Scalar number_in(const at::Tensor& tensor) {
  // Python's numbers arrive as these two, on every step.
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    if (tensor.scalar_type() == DType::Double) return *tensor.const_data_ptr<double>();
    if (tensor.scalar_type() == DType::Long) return *tensor.const_data_ptr<int64_t>();
  }
  const NativeScope scope;
  return tensor.item();
}

}  // namespace kiln
