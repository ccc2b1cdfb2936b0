#include "record/shapes/shapes.h"

#include <algorithm>

#include "compiler/lowering/lowering.h"
#include "runtime/native.h"

namespace kiln {

const at::Tensor& ShapeCall::tensor(size_t arg) const {
  static const at::Tensor undefined;
  return args[arg].isTensor() ? args[arg].toTensor() : undefined;
}

Dims ShapeCall::integers(size_t arg) const { return dims_argument(args[arg]); }

bool ShapeCall::wants_next(size_t mask_arg) const {
  return args[mask_arg].toListRef()[inference.results.size()].toBool();
}

bool ShapeCall::give(IntArrayRef sizes, DType dtype, c10::MemoryFormat format) {
  if (format == c10::MemoryFormat::ChannelsLast) {
    return give_strided(sizes, c10::get_channels_last_strides_2d(sizes), dtype);
  }
  return format == c10::MemoryFormat::Contiguous &&
         give_strided(sizes, row_major_strides(sizes), dtype);
}

bool ShapeCall::give_strided(IntArrayRef sizes, IntArrayRef strides, DType dtype) {
  Shape& shape = inference.results.emplace_back();
  shape.sizes.append(sizes.begin(), sizes.end());
  shape.strides.append(strides.begin(), strides.end());
  shape.dtype = dtype;
  return true;
}

ShapeRule find_shape_rule(std::string_view name, const Lowering* lowering) {
  if (lowering != nullptr && lowering->pointwise != nullptr) return pointwise_rule;
  if (lowering != nullptr && lowering->reduction != nullptr) return reduction_rule;
  for (const auto table : {product_rules(), normalization_rules(), indexing_rules(),
                           convolution_rules(), cell_rules()}) {
    const auto found = std::ranges::find(table, name, &NamedRule::name);
    if (found != table.end()) return found->rule;
  }
  return nullptr;
}

bool is_real(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && is_lowerable(tensor.scalar_type());
}

bool matches(const at::Tensor& tensor, IntArrayRef sizes, const at::Tensor& like) {
  return tensor.defined() && tensor.sizes() == sizes && tensor.scalar_type() == like.scalar_type();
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
