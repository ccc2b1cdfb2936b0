// Matmuls.
#include <ATen/ExpandUtils.h>

#include <array>
#include <cmath>
#include <limits>

#include "operators/tables.h"

namespace kiln {
namespace {

// Eager may refuse an alpha or beta that overflows the dtype that it computes in.
bool is_factor(const c10::IValue& number) {
  return !number.isComplexDouble() &&
         (!number.isDouble() || std::abs(number.toDouble()) <= std::numeric_limits<float>::max());
}

template <int64_t kRank>
bool matmul_rule(ShapeCall& call) {
  const at::Tensor& left = call.matmul_operand(0);
  const at::Tensor& right = call.matmul_operand(1);
  if (!is_real(left) || left.dim() != kRank || right.dim() != kRank) return false;
  Dims sizes(left.sizes());
  sizes.back() = right.size(-1);
  Dims right_sizes = sizes;
  right_sizes[kRank - 2] = left.size(-1);
  if (!matches(right, right_sizes, left)) return false;
  if (call.has("beta")) {
    const at::Tensor& addend = call.tensor("self");
    if (addend.dtype() != left.dtype() || !at::is_expandable_to(addend.sizes(), sizes) ||
        !is_factor(call.value("beta")) || !is_factor(call.value("alpha"))) {
      return false;
    }
  }
  if (call.written_arg < 0) return call.give(sizes, left.scalar_type());
  const at::Tensor& out = call.tensor("out");
  if (out.is_alias_of(left) || out.is_alias_of(right) || out.is_alias_of(call.tensor("self")))
    return false;
  return matches(out, sizes, left) && has_distinct_elements(sizes, out.strides()) &&
         call.give_strided(sizes, out.strides(), left.scalar_type());
}

View batched(const View& matrix) { return matrix.unsqueezed(matrix.rank() == 2 ? dim_bit(0) : 0); }

Value begin_matrices(Lowerer& lowerer, const View& left, const View& right) {
  const View result = lowerer.result();
  return lowerer.begin_matmul(
      result.sizes, {.kind = Handwritten::Kind::Matrices,
                     .dtype = result.dtype,
                     .arrays = {lowerer.array(batched(left)), lowerer.array(batched(right))},
                     .columns = result.sizes.back()});
}

bool lower_matmul(Lowerer& lowerer) {
  const View left = lowerer.matmul_operand(0);
  const View right = lowerer.matmul_operand(1);
  const View result = lowerer.result();
  const DType dtype = math_dtype(result.dtype);
  if (!c10::isFloatingType(dtype) || element_count(left.sizes) == 0 ||
      element_count(right.sizes) == 0)
    return false;
  Value value = begin_matrices(lowerer, left, right);
  if (lowerer.has("beta")) {
    // An alpha or beta of zero ignores what it multiplies, NaN included.
    const auto scaled = [&](Value term, ArgName factor_arg) {
      const Value factor = lowerer.operand(factor_arg, dtype);
      return select(equal(factor, 0), 0, term * factor);
    };
    const Value addend = scaled(lowerer.operand("self", dtype), "beta");
    value = scaled(value, "alpha") + addend;
  }
  lowerer.store(result, value);
  return true;
}

bool is_matrix(const at::Tensor& tensor, DType dtype) {
  return tensor.defined() && tensor.dim() == 2 && tensor.numel() > 0 &&
         tensor.scalar_type() == dtype;
}

bool is_float_or_half(const at::Tensor& tensor) {
  return is_real(tensor) && tensor.scalar_type() != DType::Double;
}

bool integer_matmul_rule(ShapeCall& call) {
  const at::Tensor& left = call.tensor("self");
  const at::Tensor& right = call.tensor("mat2");
  return (is_matrix(left, DType::Char) || is_matrix(left, DType::Byte)) &&
         is_matrix(right, DType::Char) && left.size(1) == right.size(0) &&
         call.mark_validated(DType::Int) && call.give({left.size(0), right.size(1)}, DType::Int);
}

bool lower_integer_matmul(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  lowerer.store(lowerer.result(),
                begin_matrices(lowerer, lowerer.tensor("self"), lowerer.tensor("mat2")));
  return true;
}

// The weights are [columns, K / steps].
bool give_weighted(ShapeCall& call, DType weights_dtype, int64_t steps) {
  const at::Tensor& left = call.tensor("self");
  const at::Tensor& weights = call.tensor("mat2");
  return is_float_or_half(left) && is_matrix(left, left.scalar_type()) &&
         is_matrix(weights, weights_dtype) && weights.is_contiguous() &&
         weights.size(1) * steps == left.size(1) && call.mark_validated(left.scalar_type()) &&
         call.give({left.size(0), weights.size(0)}, left.scalar_type());
}

bool int8_matmul_rule(ShapeCall& call) {
  const at::Tensor& left = call.tensor("self");
  const at::Tensor& weights = call.tensor("mat2");
  return left.dim() == 2 && weights.dim() == 2 && left.stride(1) == 1 &&
         matches(call.tensor("scales"), weights.size(0), left) &&
         call.tensor("scales").is_contiguous() && give_weighted(call, DType::Char, 1);
}

bool lower_int8_matmul(Lowerer& lowerer) {
  if (!lowerer.is_validated()) return false;
  const Value sum =
      begin_matrices(lowerer, lowerer.tensor("self"), lowerer.tensor("mat2").transposed(0, 1));
  lowerer.store(lowerer.result(), sum * lowerer.load(lowerer.tensor("scales")));
  return true;
}

bool store_scaled_matmul(Lowerer& lowerer, Handwritten::Kind kind, ArgNames weights) {
  const View result = lowerer.result();
  HandwrittenDraft handwritten{.kind = kind,
                               .dtype = result.dtype,
                               .arrays = {lowerer.array(batched(lowerer.tensor("self")))},
                               .columns = result.sizes.back()};
  for (const ArgName arg : weights)
    handwritten.arrays.push_back(lowerer.array(lowerer.tensor(arg)));
  lowerer.store(result, lowerer.begin_matmul(result.sizes, std::move(handwritten)));
  return true;
}

bool grouped_int8_matmul_rule(ShapeCall& call) {
  const at::Tensor& weights = call.tensor("mat2");
  const at::Tensor& scales = call.tensor("scales");
  const at::Tensor& zeros = call.tensor("zeros");
  return weights.dim() == 2 && is_float_or_half(scales) && is_matrix(zeros, DType::Char) &&
         scales.sizes() == zeros.sizes() && scales.size(0) == weights.size(0) &&
         weights.size(1) % scales.size(1) == 0 && give_weighted(call, DType::Char, 1);
}

bool lower_grouped_int8_matmul(Lowerer& lowerer) {
  return lowerer.is_validated() &&
         store_scaled_matmul(lowerer, Handwritten::Kind::ScaledBytes, {"mat2", "scales", "zeros"});
}

bool int4_matmul_rule(ShapeCall& call) {
  const at::Tensor& left = call.tensor("self");
  const at::Tensor& weights = call.tensor("mat2");
  const int64_t group = call.integer("qGroupSize");
  const bool is_group = group == 32 || group == 64 || group == 128 || group == 256;
  return left.dim() == 2 && weights.dim() == 2 && left.is_contiguous() && is_group &&
         left.size(1) % group == 0 && weights.size(0) % 16 == 0 &&
         matches(call.tensor("qScaleAndZeros"), {left.size(1) / group, weights.size(0), 2}, left) &&
         call.tensor("qScaleAndZeros").is_contiguous() && give_weighted(call, DType::Byte, 2);
}

bool lower_int4_matmul(Lowerer& lowerer) {
  return lowerer.is_validated() && lowerer.traits().reads_nibbles &&
         store_scaled_matmul(lowerer, Handwritten::Kind::ScaledNibbles, {"mat2", "qScaleAndZeros"});
}

// Eager accepts and returns only rows that are aligned to this many elements, as a GPU needs.
int64_t grouped_alignment(const at::Tensor& tensor) { return 16 / tensor.element_size(); }

bool is_grouped_operand(const at::Tensor& tensor) {
  if (!is_float_or_half(tensor) || tensor.dim() < 2 || tensor.dim() > 3) return false;
  const auto is_dense_along = [&](int64_t dim, int64_t other) {
    return tensor.stride(dim) == 1 &&
           tensor.stride(other) >= std::max<int64_t>(tensor.size(dim), 1);
  };
  const bool is_transposed = is_dense_along(-2, -1);
  return (is_transposed || is_dense_along(-1, -2)) &&
         tensor.stride(is_transposed ? -1 : -2) % grouped_alignment(tensor) == 0;
}

// Two stacks of matrices take no offsets. Otherwise there is one for each matrix of a stack.
bool has_fitting_offsets(const at::Tensor& left, const at::Tensor& right, const at::Tensor& ends) {
  if (left.dim() == 3 && right.dim() == 3) return !ends.defined() && left.size(0) == right.size(0);
  const at::Tensor& stack = left.dim() == 3 ? left : right;
  return ends.defined() && ends.dim() == 1 && ends.scalar_type() == DType::Int &&
         ends.stride(0) == 1 && (stack.dim() == 2 || stack.size(0) == ends.size(0));
}

bool grouped_matmul_rule(ShapeCall& call) {
  const at::Tensor& left = call.tensor("self");
  const at::Tensor& right = call.tensor("mat2");
  const at::Tensor& ends = call.tensor("offs");
  const DType dtype = left.scalar_type();
  if (!is_grouped_operand(left) || !is_grouped_operand(right) || right.scalar_type() != dtype ||
      !has_fitting_offsets(left, right, ends) || call.tensor("bias").defined() ||
      call.value("out_dtype").toOptional<DType>().value_or(dtype) != dtype) {
    return false;
  }
  if (left.size(-1) == right.size(-2)) {
    call.mark_validated(dtype);
  } else {
    // The operands' K may differ when the offsets split K, if no offset exceeds the shorter one.
    if (left.dim() == 3 || right.dim() == 3) return false;
    call.inference.can_fail = true;
  }
  Dims sizes{left.size(-2), right.size(-1)};
  if (left.dim() == right.dim())
    sizes.insert(sizes.begin(), (ends.defined() ? ends : left).size(0));
  Dims padded = sizes;
  padded.back() = round_up(padded.back(), grouped_alignment(left));
  return call.give_strided(sizes, row_major_strides(padded), dtype);
}

bool lower_grouped_matmul(Lowerer& lowerer) {
  const View left = lowerer.tensor("self");
  const View right = lowerer.tensor("mat2");
  const View ends = lowerer.tensor("offs");
  const View result = lowerer.result();
  if (!lowerer.is_validated() || !suits_handwritten(left) || !suits_handwritten(right) ||
      !suits_handwritten(result))
    return false;
  if (lowerer.is_none("offs")) {
    lowerer.store(result, begin_matrices(lowerer, left, right));
    return true;
  }
  HandwrittenDraft handwritten{
      .kind = Handwritten::Kind::GroupedMatrices,
      .dtype = result.dtype,
      .arrays = {lowerer.array(left), lowerer.array(right), lowerer.array(ends)},
      .columns = result.sizes.back()};
  lowerer.store(result, lowerer.begin_matmul(result.sizes, std::move(handwritten)));
  return true;
}

constexpr auto kMatmuls = std::to_array<Entry>({
    {"mm", matmul_rule<2>, lower_matmul, PrefersOut, Role::Matmul, {"self", "mat2"}},
    {"mm.out", matmul_rule<2>, lower_matmul, 0, Role::Matmul, {"self", "mat2"}},
    {"bmm", matmul_rule<3>, lower_matmul, PrefersOut, Role::Matmul, {"self", "mat2"}},
    {"bmm.out", matmul_rule<3>, lower_matmul, 0, Role::Matmul, {"self", "mat2"}},
    {"addmm", matmul_rule<2>, lower_matmul, PrefersOut, Role::Matmul, {"mat1", "mat2"}},
    {"addmm.out", matmul_rule<2>, lower_matmul, 0, Role::Matmul, {"mat1", "mat2"}},
    {"baddbmm", matmul_rule<3>, lower_matmul, PrefersOut, Role::Matmul, {"batch1", "batch2"}},
    {"_grouped_mm", grouped_matmul_rule, lower_grouped_matmul, RecordWhole, Role::Matmul},
    {"_int_mm", integer_matmul_rule, lower_integer_matmul, 0, Role::Matmul},
    {"_weight_int8pack_mm", int8_matmul_rule, lower_int8_matmul, 0, Role::Matmul},
    {"_grouped_int8_mm", grouped_int8_matmul_rule, lower_grouped_int8_matmul, 0, Role::Matmul},
    {"_weight_int4pack_mm_for_cpu", int4_matmul_rule, lower_int4_matmul, 0, Role::Matmul},
});

}  // namespace

std::span<const Entry> matmul_operators() { return kMatmuls; }

}  // namespace kiln
