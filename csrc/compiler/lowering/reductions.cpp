// Operators that reduce one tensor over some of its dimensions.
#include <array>
#include <cmath>

#include "compiler/lowering/lowering.h"
#include "graph/operator.h"

namespace kiln {
namespace {

using enum Reduction::Gives;

template <Prim kPrim>
Value reduce(Lowerer& lowerer, Value x) {
  return lowerer.reduce(kPrim, x);
}

template <Prim kPrim>
Value reduce_truth(Lowerer& lowerer, Value x) {
  return lowerer.reduce(kPrim, x.to(DType::Bool));
}

// In double, as eager's: the deviations of nearly equal floats need the mean's extra digits.
Value variance(Lowerer& lowerer, Value x) {
  const Value wide = x.to(DType::Double);
  const Value correction =
      lowerer.is_none(2) ? wide.constant(1) : lowerer.operand(2, DType::Double);
  const Value freedom = maximum(lowerer.reduced_count(DType::Double) - correction, 0);
  return lowerer.sum(square(wide - lowerer.mean(wide))) / freedom;
}

Value vector_norm(Lowerer& lowerer, Value x) {
  const double order = lowerer.baked();
  // Eager takes no power of a lone element, which could overflow, unless it is a 0-d tensor's and
  // a dimension is named.
  const bool names_absent_dim = lowerer.tensor(0).rank() == 0 && lowerer.length(2) > 0;
  if (order != 0 && !lowerer.reduces() && !names_absent_dim) return abs(x);
  if (order == 1) return lowerer.sum(abs(x));
  if (order == 2) return sqrt(lowerer.sum(square(x)));
  if (order == 0) return lowerer.sum(differs(x, 0).to(x.dtype()));
  if (std::isinf(order))
    return lowerer.reduce(order > 0 ? Prim::ReduceMax : Prim::ReduceMin, abs(x));
  const Value exponent = lowerer.operand(1, x.dtype());
  return arithmetic(Prim::Pow, lowerer.sum(arithmetic(Prim::Pow, abs(x), exponent)), 1 / exponent);
}

// The first position that holds `best`, counted over the reduced dimensions.
Value position_of(Lowerer& lowerer, Value x, Value best, const View& input, DimMask reduced) {
  Quantities strides(input.rank());
  Quantity count = 1;
  for (size_t dim = input.rank(); dim-- > 0;) {
    if (!has_dim(reduced, dim)) continue;
    strides[dim] = count;
    count *= input.sizes[dim];
  }
  const Value is_best = equal(x, best) | is_nan(x);
  const Value position = lowerer.index(strides);
  return lowerer.reduce(Prim::ReduceMin,
                        select(is_best, position, lowerer.number(count, DType::Long)));
}

constexpr auto kReductions = std::to_array<Reduction>({
    {"sum.dim_IntList", 1, 2, 3, Widened, reduce<Prim::ReduceSum>},
    {"mean.dim", 1, 2, 3, Floats, [](Lowerer& lowerer, Value x) { return lowerer.mean(x); }},
    {"prod", -1, -1, 1, Widened, reduce<Prim::ReduceProd>},
    {"prod.dim_int", 1, 2, 3, Widened, reduce<Prim::ReduceProd>},
    {"max", -1, -1, -1, Same, reduce<Prim::ReduceMax>},
    {"min", -1, -1, -1, Same, reduce<Prim::ReduceMin>},
    {"amax", 1, 2, -1, Same, reduce<Prim::ReduceMax>},
    {"amin", 1, 2, -1, Same, reduce<Prim::ReduceMin>},
    {"max.dim", 1, 2, -1, SameAndIndex, reduce<Prim::ReduceMax>},
    {"min.dim", 1, 2, -1, SameAndIndex, reduce<Prim::ReduceMin>},
    {"argmax", 1, 2, -1, Index, reduce<Prim::ReduceMax>},
    {"argmin", 1, 2, -1, Index, reduce<Prim::ReduceMin>},
    {"any", -1, -1, -1, Bool, reduce_truth<Prim::ReduceMax>},
    {"any.dim", 1, 2, -1, Bool, reduce_truth<Prim::ReduceMax>},
    {"any.dims", 1, 2, -1, Bool, reduce_truth<Prim::ReduceMax>},
    {"all.dims", 1, 2, -1, Bool, reduce_truth<Prim::ReduceMin>},
    {"all", -1, -1, -1, Bool, reduce_truth<Prim::ReduceMin>},
    {"all.dim", 1, 2, -1, Bool, reduce_truth<Prim::ReduceMin>},
    {"var.correction", 1, 3, -1, Floats, variance},
    {"std.correction", 1, 3, -1, Floats,
     [](Lowerer& lowerer, Value x) { return sqrt(variance(lowerer, x)); }},
    {"linalg_vector_norm", 2, 3, 4, Floats, vector_norm},
});

}  // namespace

std::span<const Reduction> reduction_operators() { return kReductions; }

bool lower_reduction(Lowerer& lowerer) {
  const Reduction& entry = *lowerer.node().op->lowering->reduction;
  const View input = lowerer.tensor(0);
  DimMask reduced = 0;
  for (const int64_t dim : entry.dim_arg < 0 ? Dims() : lowerer.integers(entry.dim_arg)) {
    reduced |= dim_bit(wrap_dim(dim, input.rank()));
  }
  const bool takes_all = reduced == 0 && (entry.dim_arg < 0 || lowerer.is_none(entry.dim_arg) ||
                                          entry.reads_empty_as_all());
  if (takes_all || reduced == first_dims(input.rank())) {
    reduced = first_dims(input.rank());
    lowerer.begin_total(input.sizes);
  } else {
    lowerer.begin(input.sizes, reduced);
  }
  const auto result = [&](int index) {
    const View view = lowerer.result(index);
    return view.rank() == input.rank() ? view : view.unsqueezed(reduced);
  };

  Value x = lowerer.load(input);
  // Eager converts the input of a sum or a product to the result's dtype. That of a mean it only
  // converts to the dtype that it sums in.
  if (entry.dtype_arg >= 0) {
    const DType dtype = result(0).dtype;
    x = x.rounded_to(entry.gives == Floats ? math_dtype(dtype) : dtype);
  }
  const Value value = entry.formula(lowerer, x);
  if (!value) return false;
  if (entry.gives != Index) lowerer.store(result(0), value);
  if (entry.gives == Index || entry.gives == SameAndIndex) {
    lowerer.store(result(entry.gives == Index ? 0 : 1),
                  position_of(lowerer, x, value, input, reduced));
  }
  return true;
}

}  // namespace kiln
