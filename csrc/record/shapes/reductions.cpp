// The rule for every entry of the reduction table.
#include "compiler/lowering/lowering.h"
#include "record/shapes/shapes.h"

namespace kiln {
namespace {

// Undefined where the rule is not sure.
DType result_dtype(Reduction::Gives gives, const at::Tensor& input) {
  const DType dtype = input.scalar_type();
  switch (gives) {
    case Reduction::Gives::Widened:
      return is_real(input) ? dtype : DType::Long;
    case Reduction::Gives::Floats:
      return is_real(input) ? dtype : DType::Undefined;
    case Reduction::Gives::Bool:
      return dtype == DType::Byte ? dtype : DType::Bool;
    case Reduction::Gives::Index:
      return dtype == DType::Bool ? DType::Undefined : DType::Long;
    default:
      return dtype;
  }
}

}  // namespace

bool reduction_rule(ShapeCall& call) {
  const Reduction& entry = *call.lowering->reduction;
  const at::Tensor& input = call.tensor(0);
  const size_t rank = input.dim();
  if (input.numel() == 0 || rank >= kMaxMaskedRank || !is_lowerable(input.scalar_type()))
    return false;
  const DType dtype = result_dtype(entry.gives, input);
  if (dtype == DType::Undefined) return false;
  if (entry.dtype_arg >= 0 && !call.args[entry.dtype_arg].isNone() &&
      call.args[entry.dtype_arg].toScalarType() != dtype) {
    return false;
  }

  DimMask reduced = 0;
  for (const int64_t dim : entry.dim_arg < 0 ? Dims() : call.integers(entry.dim_arg)) {
    if (!is_dim_of(dim, input) || has_dim(reduced, wrap_dim(dim, rank))) return false;
    reduced |= dim_bit(wrap_dim(dim, rank));
  }
  if (reduced == 0 && entry.dim_arg >= 0 && call.args[entry.dim_arg].isList() &&
      !entry.reads_empty_as_all())
    return false;
  const bool keeps_dims = entry.keepdim_arg >= 0 && call.flag(entry.keepdim_arg);
  Dims sizes;
  for (size_t dim = 0; dim < rank; ++dim) {
    if (reduced != 0 && !has_dim(reduced, dim)) {
      sizes.push_back(input.sizes()[dim]);
    } else if (keeps_dims) {
      sizes.push_back(1);
    }
  }
  return call.give(sizes, dtype) &&
         (entry.gives != Reduction::Gives::SameAndIndex || call.give(sizes, DType::Long));
}

}  // namespace kiln
