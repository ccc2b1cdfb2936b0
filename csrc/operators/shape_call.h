// Shape rules: the metadata of an operator's results, worked out without running it.
//
// A rule only has to know the common, valid calls. When it declines, the operator is probed, which
// is also how a wrong call gets eager's own error.
#pragma once

#include <ATen/core/ivalue.h>

#include "graph/operator.h"
#include "operators/shape.h"

namespace kiln {

using Shapes = c10::SmallVector<Shape, 1>;

struct Temporary {
  int64_t elements;
  DType dtype;
};

struct Inference {
  Shapes results;  // one for each return; for a returned argument, what it becomes
  c10::SmallVector<Temporary, 6> temporaries;
  DType promoted = DType::Undefined;
  bool can_fail = false;
};

struct ShapeCall {
  Args args;
  Inference& inference;
  const Operator& op;
  int written_arg;  // the argument that is returned, or -1

  bool has(ArgName arg) const { return op.has(arg); }
  const c10::IValue& value(ArgName arg) const { return args[op.position(arg)]; }
  const at::Tensor& tensor(ArgName arg) const;  // undefined for None
  const at::Tensor& matmul_operand(size_t index) const {
    return tensor(ArgName::at(op.matmul_operands[index]));
  }
  const at::Tensor& written() const { return tensor(ArgName::at(written_arg)); }
  int64_t integer(ArgName arg) const { return value(arg).toInt(); }
  Dims integers(ArgName arg) const;
  bool flag(ArgName arg) const { return value(arg).toBool(); }
  // Whether the mask argument asks for the result that is added next.
  bool wants_next(ArgName mask) const;

  // Each adds a result, and returns true.
  bool give(IntArrayRef sizes, DType dtype,
            c10::MemoryFormat format = c10::MemoryFormat::Contiguous);
  bool give_like(const at::Tensor& tensor) { return give(tensor.sizes(), tensor.scalar_type()); }
  bool give_strided(IntArrayRef sizes, IntArrayRef strides, DType dtype);
  // Tells the lowering that the call is a valid and ordinary one, in this dtype.
  bool mark_validated(DType dtype) {
    inference.promoted = dtype;
    return true;
  }
  bool give_undefined() { return give_strided({}, {}, DType::Undefined); }
  // A temporary between the pieces of a lowering. It gets no memory unless a piece uses it.
  void give_temporary(int64_t elements, DType dtype) {
    inference.temporaries.push_back({elements, dtype});
  }
};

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
// Eager refuses a number that would overflow.
bool fits(const c10::Scalar& number, DType dtype);
// Of int64 or int32.
bool is_index(const at::Tensor& tensor);
// Has elements, a dtype that every kernel takes, and the call's "dim".
bool is_plain_along(const ShapeCall& call, const at::Tensor& tensor);
Dims sizes_with(const at::Tensor& tensor, int64_t dim, int64_t size);

}  // namespace kiln
