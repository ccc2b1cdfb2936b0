// Operators that reduce one tensor over some of its dimensions.
#include <array>
#include <cmath>

#include "operators/tables.h"

namespace kiln {
namespace {

enum class Gives : uint8_t { Same, Widened, Floats, Bool, Index, SameAndIndex };
using Summary = Value (*)(Lowerer&, Value);

// An empty list of dimensions means all of them, except to `any` and `all`.
bool reads_empty_as_all(Gives gives) { return gives != Gives::Bool; }

// Undefined where the rule is not sure.
DType result_dtype(Gives gives, const at::Tensor& input) {
  const DType dtype = input.scalar_type();
  switch (gives) {
    case Gives::Widened:
      return is_real(input) ? dtype : DType::Long;
    case Gives::Floats:
      return is_real(input) ? dtype : DType::Undefined;
    case Gives::Bool:
      return dtype == DType::Byte ? dtype : DType::Bool;
    case Gives::Index:
      return dtype == DType::Bool ? DType::Undefined : DType::Long;
    default:
      return dtype;
  }
}

// An empty mask reduces every dimension.
Dims reduced_sizes(IntArrayRef input, DimMask reduced, bool keeps_dims) {
  Dims sizes;
  for (size_t dim = 0; dim < input.size(); ++dim) {
    if (reduced != 0 && !has_dim(reduced, dim)) {
      sizes.push_back(input[dim]);
    } else if (keeps_dims) {
      sizes.push_back(1);
    }
  }
  return sizes;
}

bool reduction_rule(ShapeCall& call, Gives gives) {
  const at::Tensor& input = call.tensor("self");
  const size_t rank = input.dim();
  if (input.numel() == 0 || rank >= kMaxMaskedRank || !is_lowerable(input.scalar_type()))
    return false;
  const DType dtype = result_dtype(gives, input);
  if (dtype == DType::Undefined) return false;
  if (call.has("dtype") && !call.value("dtype").isNone() &&
      call.value("dtype").toScalarType() != dtype) {
    return false;
  }

  DimMask reduced = 0;
  for (const int64_t dim : call.has("dim") ? call.integers("dim") : Dims()) {
    if (!is_dim_of(dim, input) || has_dim(reduced, wrap_dim(dim, rank))) return false;
    reduced |= dim_bit(wrap_dim(dim, rank));
  }
  if (reduced == 0 && call.has("dim") && call.value("dim").isList() && !reads_empty_as_all(gives))
    return false;
  const bool keeps_dims = call.has("keepdim") && call.flag("keepdim");
  const Dims sizes = reduced_sizes(input.sizes(), reduced, keeps_dims);
  if (call.has("out")) {
    const at::Tensor& out = call.written();
    if (out.scalar_type() != dtype || out.is_alias_of(input)) return false;
    if (out.sizes() == IntArrayRef(sizes)) return call.give_strided(sizes, out.strides(), dtype);
    if (out.numel() != 0) return false;
  }
  return call.give(sizes, dtype) && (gives != Gives::SameAndIndex || call.give(sizes, DType::Long));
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

bool lower_reduction(Lowerer& lowerer, Gives gives, Summary summary) {
  const View input = lowerer.tensor("self");
  DimMask reduced = 0;
  for (const int64_t dim : lowerer.has("dim") ? lowerer.integers("dim") : Dims()) {
    reduced |= dim_bit(wrap_dim(dim, input.rank()));
  }
  const bool takes_all =
      reduced == 0 && (!lowerer.has("dim") || lowerer.is_none("dim") || reads_empty_as_all(gives));
  if (takes_all || reduced == first_dims(input.rank())) {
    reduced = first_dims(input.rank());
    lowerer.begin_full_reduction(input.sizes);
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
  if (lowerer.has("dtype")) {
    const DType dtype = result(0).dtype;
    x = x.rounded_to(gives == Gives::Floats ? math_dtype(dtype) : dtype);
  }
  const Value value = summary(lowerer, x);
  if (!value) return false;
  if (gives != Gives::Index) lowerer.store(result(0), value);
  if (gives == Gives::Index || gives == Gives::SameAndIndex) {
    lowerer.store(result(gives == Gives::Index ? 0 : 1),
                  position_of(lowerer, x, value, input, reduced));
  }
  return true;
}

template <Gives kGives, Summary kSummary>
constexpr Entry reduction(std::string_view name) {
  return {name, [](ShapeCall& call) { return reduction_rule(call, kGives); },
          [](Lowerer& lowerer) { return lower_reduction(lowerer, kGives, kSummary); }};
}

template <Prim kPrim>
Value reduce(Lowerer& lowerer, Value x) {
  return lowerer.reduce(kPrim, x);
}

template <Prim kPrim>
Value reduce_truth(Lowerer& lowerer, Value x) {
  return lowerer.reduce(kPrim, x.to(DType::Bool));
}

Value mean(Lowerer& lowerer, Value x) { return lowerer.mean(x); }

// In double, as eager's: the deviations of nearly equal floats need the mean's extra digits.
Value variance(Lowerer& lowerer, Value x) {
  const Value wide = x.to(DType::Double);
  const Value correction = lowerer.is_none("correction")
                               ? wide.constant(1)
                               : lowerer.operand("correction", DType::Double);
  const Value freedom = maximum(lowerer.reduced_count(DType::Double) - correction, 0);
  return lowerer.sum(square(wide - lowerer.mean(wide))) / freedom;
}

Value deviation(Lowerer& lowerer, Value x) { return sqrt(variance(lowerer, x)); }

Value vector_norm(Lowerer& lowerer, Value x) {
  const double order = lowerer.baked();
  // Eager takes no power of a single element, which could overflow, unless it is a 0-d tensor's and
  // a dimension is named.
  const bool names_absent_dim = lowerer.tensor("self").rank() == 0 && lowerer.length("dim") > 0;
  if (order != 0 && !lowerer.reduces() && !names_absent_dim) return abs(x);
  if (order == 1) return lowerer.sum(abs(x));
  if (order == 2) return sqrt(lowerer.sum(square(x)));
  if (order == 0) return lowerer.sum(differs(x, 0).to(x.dtype()));
  if (std::isinf(order))
    return lowerer.reduce(order > 0 ? Prim::ReduceMax : Prim::ReduceMin, abs(x));
  const Value exponent = lowerer.operand("ord", x.dtype());
  return arithmetic(Prim::Pow, lowerer.sum(arithmetic(Prim::Pow, abs(x), exponent)), 1 / exponent);
}

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::array kNormOrders{0.0, 1.0, 2.0, kInfinity, -kInfinity};

constexpr auto kReductions = std::to_array<Entry>({
    reduction<Gives::Widened, reduce<Prim::ReduceSum>>("sum.dim_IntList"),
    reduction<Gives::Widened, reduce<Prim::ReduceSum>>("sum.IntList_out"),
    reduction<Gives::Floats, mean>("mean.dim"),
    reduction<Gives::Floats, mean>("mean.out"),
    reduction<Gives::Widened, reduce<Prim::ReduceProd>>("prod"),
    reduction<Gives::Widened, reduce<Prim::ReduceProd>>("prod.dim_int"),
    reduction<Gives::Same, reduce<Prim::ReduceMax>>("max"),
    reduction<Gives::Same, reduce<Prim::ReduceMin>>("min"),
    reduction<Gives::Same, reduce<Prim::ReduceMax>>("amax"),
    reduction<Gives::Same, reduce<Prim::ReduceMin>>("amin"),
    reduction<Gives::SameAndIndex, reduce<Prim::ReduceMax>>("max.dim"),
    reduction<Gives::SameAndIndex, reduce<Prim::ReduceMin>>("min.dim"),
    reduction<Gives::Index, reduce<Prim::ReduceMax>>("argmax"),
    reduction<Gives::Index, reduce<Prim::ReduceMin>>("argmin"),
    reduction<Gives::Bool, reduce_truth<Prim::ReduceMax>>("any"),
    reduction<Gives::Bool, reduce_truth<Prim::ReduceMax>>("any.dim"),
    reduction<Gives::Bool, reduce_truth<Prim::ReduceMax>>("any.dims"),
    reduction<Gives::Bool, reduce_truth<Prim::ReduceMin>>("all.dims"),
    reduction<Gives::Bool, reduce_truth<Prim::ReduceMin>>("all"),
    reduction<Gives::Bool, reduce_truth<Prim::ReduceMin>>("all.dim"),
    reduction<Gives::Floats, variance>("var.correction"),
    reduction<Gives::Floats, deviation>("std.correction"),
    reduction<Gives::Floats, vector_norm>("linalg_vector_norm").baking({"ord", kNormOrders}),
});

}  // namespace

std::span<const Entry> reduction_operators() { return kReductions; }

}  // namespace kiln
