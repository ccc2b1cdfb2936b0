// Shape rules: the metadata of an operator's results, worked out without running it.
//
// A rule only has to know the common, valid calls. When it declines, the operator is probed, which
// is also how a wrong call gets eager's own error.
#pragma once

#include <span>
#include <string_view>

#include "record/tensor.h"

namespace kiln {

struct Lowering;

using Args = c10::ArrayRef<c10::IValue>;
using Shapes = c10::SmallVector<Shape, 1>;

struct Inference {
  Shapes results;  // one for each return; for a returned argument, what it becomes
  DType promoted = DType::Undefined;
  bool can_fail = false;
};

struct ShapeCall {
  Args args;
  Inference& inference;
  const Lowering* lowering;
  int written_arg;  // the argument that is returned, or -1

  // Undefined for None.
  const at::Tensor& tensor(size_t arg) const;
  int64_t integer(size_t arg) const { return args[arg].toInt(); }
  Dims integers(size_t arg) const;
  bool flag(size_t arg) const { return args[arg].toBool(); }
  // Whether the mask argument asks for the result that is added next.
  bool wants_next(size_t mask_arg) const;

  // Each adds a result, and returns true.
  bool give(IntArrayRef sizes, DType dtype,
            c10::MemoryFormat format = c10::MemoryFormat::Contiguous);
  bool give_like(const at::Tensor& tensor) { return give(tensor.sizes(), tensor.scalar_type()); }
  bool give_strided(IntArrayRef sizes, IntArrayRef strides, DType dtype);
  // Tells the lowering that the call is a valid and ordinary one, in this dtype.
  bool vouch(DType dtype) {
    inference.promoted = dtype;
    return true;
  }
  bool give_undefined() { return give_strided({}, {}, DType::Undefined); }
};

using ShapeRule = bool (*)(ShapeCall&);

struct NamedRule {
  std::string_view name;  // with its overload, without "aten::"
  ShapeRule rule;
};

bool pointwise_rule(ShapeCall& call);
bool reduction_rule(ShapeCall& call);
std::span<const NamedRule> product_rules();
std::span<const NamedRule> normalization_rules();
std::span<const NamedRule> indexing_rules();
std::span<const NamedRule> convolution_rules();
std::span<const NamedRule> cell_rules();

ShapeRule find_shape_rule(std::string_view name, const Lowering* lowering);

// Float, double, half or bfloat16.
bool is_real(const at::Tensor& tensor);
// Defined, with these sizes and the dtype of `like`.
bool matches(const at::Tensor& tensor, IntArrayRef sizes, const at::Tensor& like);
inline bool matches(const at::Tensor& tensor, const at::Tensor& like) {
  return matches(tensor, like.sizes(), like);
}
inline bool absent_or_matches(const at::Tensor& tensor, IntArrayRef sizes, const at::Tensor& like) {
  return !tensor.defined() || matches(tensor, sizes, like);
}
inline bool is_dim_of(int64_t dim, const at::Tensor& tensor) {
  return dim >= -tensor.dim() && dim < tensor.dim();
}

// The value of a 0-d CPU tensor.
c10::Scalar number_in(const at::Tensor& tensor);

}  // namespace kiln
