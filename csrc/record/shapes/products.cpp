// Matrix products and attention.
#include <ATen/ExpandUtils.h>

#include <array>
#include <cmath>
#include <limits>

#include "record/shapes/shapes.h"

namespace kiln {
namespace {

// Eager may refuse one that overflows the dtype that it computes in.
bool is_factor(const c10::IValue& number) {
  return !number.isComplexDouble() &&
         (!number.isDouble() || std::abs(number.toDouble()) <= std::numeric_limits<float>::max());
}

// (left, right), or with kFirst = 1: (addend, left, right, beta, alpha)
template <int64_t kRank, size_t kFirst>
bool product(ShapeCall& call) {
  const at::Tensor& left = call.tensor(kFirst);
  const at::Tensor& right = call.tensor(kFirst + 1);
  if (!is_real(left) || left.dim() != kRank || right.dim() != kRank) return false;
  Dims sizes(left.sizes());
  sizes.back() = right.size(-1);
  Dims right_sizes = sizes;
  right_sizes[kRank - 2] = left.size(-1);
  if (!matches(right, right_sizes, left)) return false;
  if (kFirst == 1) {
    const at::Tensor& addend = call.tensor(0);
    if (addend.dtype() != left.dtype() || !at::is_expandable_to(addend.sizes(), sizes) ||
        !is_factor(call.args[3]) || !is_factor(call.args[4])) {
      return false;
    }
  }
  if (call.written_arg < 0) return call.give(sizes, left.scalar_type());
  const at::Tensor& out = call.tensor(call.written_arg);
  for (size_t arg = 0; arg < kFirst + 2; ++arg) {
    if (out.is_alias_of(call.tensor(arg))) return false;
  }
  return matches(out, sizes, left) && has_distinct_elements(sizes, out.strides()) &&
         call.give_strided(sizes, out.strides(), left.scalar_type());
}

bool is_matrix(const at::Tensor& tensor, DType dtype) {
  return tensor.defined() && tensor.dim() == 2 && tensor.numel() > 0 &&
         tensor.scalar_type() == dtype;
}

bool is_narrow_real(const at::Tensor& tensor) {
  return is_real(tensor) && tensor.scalar_type() != DType::Double;
}

// (left, right)
bool integer_product(ShapeCall& call) {
  const at::Tensor& left = call.tensor(0);
  const at::Tensor& right = call.tensor(1);
  return (is_matrix(left, DType::Char) || is_matrix(left, DType::Byte)) &&
         is_matrix(right, DType::Char) && left.size(1) == right.size(0) && call.vouch(DType::Int) &&
         call.give({left.size(0), right.size(1)}, DType::Int);
}

// (real left, weights [columns, depth / steps], ...)
bool give_weighted(ShapeCall& call, DType weights_dtype, int64_t steps) {
  const at::Tensor& left = call.tensor(0);
  const at::Tensor& weights = call.tensor(1);
  return is_narrow_real(left) && is_matrix(left, left.scalar_type()) &&
         is_matrix(weights, weights_dtype) && weights.is_contiguous() &&
         weights.size(1) * steps == left.size(1) && call.vouch(left.scalar_type()) &&
         call.give({left.size(0), weights.size(0)}, left.scalar_type());
}

// (left, weights, scales)
bool int8_product(ShapeCall& call) {
  const at::Tensor& left = call.tensor(0);
  const at::Tensor& weights = call.tensor(1);
  return left.dim() == 2 && weights.dim() == 2 && left.stride(1) == 1 &&
         matches(call.tensor(2), weights.size(0), left) && call.tensor(2).is_contiguous() &&
         give_weighted(call, DType::Char, 1);
}

// (left, weights, scales, zeros)
bool grouped_int8_product(ShapeCall& call) {
  const at::Tensor& weights = call.tensor(1);
  const at::Tensor& scales = call.tensor(2);
  const at::Tensor& zeros = call.tensor(3);
  return weights.dim() == 2 && is_narrow_real(scales) && is_matrix(zeros, DType::Char) &&
         scales.sizes() == zeros.sizes() && scales.size(0) == weights.size(0) &&
         weights.size(1) % scales.size(1) == 0 && give_weighted(call, DType::Char, 1);
}

// (left, weights, group, scales and zeros)
bool int4_product(ShapeCall& call) {
  const at::Tensor& left = call.tensor(0);
  const at::Tensor& weights = call.tensor(1);
  const int64_t group = call.integer(2);
  const bool is_group = group == 32 || group == 64 || group == 128 || group == 256;
  return left.dim() == 2 && weights.dim() == 2 && left.is_contiguous() && is_group &&
         left.size(1) % group == 0 && weights.size(0) % 16 == 0 &&
         matches(call.tensor(3), {left.size(1) / group, weights.size(0), 2}, left) &&
         call.tensor(3).is_contiguous() && give_weighted(call, DType::Byte, 2);
}

// Of sizes [batch, heads, length, ...], with the length outside the heads in memory.
bool give_heads_inside(ShapeCall& call, Dims sizes, DType dtype) {
  std::swap(sizes[1], sizes[2]);
  Dims strides = row_major_strides(sizes);
  std::swap(sizes[1], sizes[2]);
  std::swap(strides[1], strides[2]);
  return call.give_strided(sizes, strides, dtype);
}

// Kiln's own operators for dropout end in a seed. They stand for eager's plain matrix products, and
// lay their results out as those do.
bool has_seed(const ShapeCall& call) { return call.args.back().isTensor(); }

// The query, key and value start at `first`.
bool is_plain_attention(const ShapeCall& call, size_t first, size_t dropout_arg) {
  const at::Tensor& query = call.tensor(first);
  const at::Tensor& key = call.tensor(first + 1);
  if (!is_real(query) || query.dim() != 4 || key.dim() != 4 || query.numel() == 0 ||
      key.numel() == 0 || (!has_seed(call) && call.args[dropout_arg].toDouble() != 0)) {
    return false;
  }
  const at::Tensor& mask = call.tensor(dropout_arg + 2);
  const std::array scores{query.size(0), query.size(1), query.size(2), key.size(2)};
  if (mask.defined() && (mask.dtype() != query.dtype() || (mask.dim() != 2 && mask.dim() != 4) ||
                         !at::is_expandable_to(mask.sizes(), scores))) {
    return false;
  }
  return matches(key, {query.size(0), key.size(1), key.size(2), query.size(3)}, query) &&
         matches(call.tensor(first + 2), key) && query.size(1) % key.size(1) == 0;
}

// (query, key, value, dropout_p, is_causal, attn_mask?, scale?) -> (output, logsumexp)
bool attention(ShapeCall& call) {
  if (!is_plain_attention(call, 0, 3)) return false;
  const at::Tensor& query = call.tensor(0);
  const DType dtype = query.scalar_type();
  const Dims strides = query.is_non_overlapping_and_dense()
                           ? Dims(query.strides())
                           : Dims(at::infer_dense_strides(query.sizes(), query.strides()));
  return call.vouch(dtype) &&
         (has_seed(call) ? call.give_like(query)
                         : call.give_strided(query.sizes(), strides, dtype)) &&
         give_heads_inside(call, Dims(query.sizes().slice(0, 3)),
                           dtype == DType::Double ? dtype : DType::Float);
}

// (grad, query, key, value, output, logsumexp, dropout_p, is_causal, attn_mask?, scale?)
bool attention_backward(ShapeCall& call) {
  const at::Tensor& query = call.tensor(1);
  if (!is_plain_attention(call, 1, 6) || !matches(call.tensor(0), query)) return false;
  const at::Tensor& logsumexp = call.tensor(5);
  if (matches(call.tensor(4), query) && logsumexp.defined() &&
      logsumexp.scalar_type() == DType::Float && logsumexp.sizes() == query.sizes().slice(0, 3))
    call.vouch(query.scalar_type());
  for (size_t arg = 1; arg <= 3; ++arg) {
    const at::Tensor& input = call.tensor(arg);
    if (!has_seed(call)) {
      give_heads_inside(call, Dims(input.sizes()), input.scalar_type());
    } else if (arg != 2 || input.size(1) != query.size(1)) {
      call.give_like(input);
    } else {
      // Eager's is that of the transposed keys, unless it has to sum over heads.
      const IntArrayRef sizes = input.sizes();
      call.give_strided(sizes, {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], 1, sizes[2]},
                        input.scalar_type());
    }
  }
  return true;
}

constexpr auto kProductRules = std::to_array<NamedRule>({
    {"mm", product<2, 0>},
    {"mm.out", product<2, 0>},
    {"bmm", product<3, 0>},
    {"bmm.out", product<3, 0>},
    {"addmm", product<2, 1>},
    {"addmm.out", product<2, 1>},
    {"baddbmm", product<3, 1>},
    {"_int_mm", integer_product},
    {"_weight_int8pack_mm", int8_product},
    {"_grouped_int8_mm", grouped_int8_product},
    {"_weight_int4pack_mm_for_cpu", int4_product},
    {"_scaled_dot_product_flash_attention_for_cpu", attention},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward},
    {"_dropout_attention", attention},
    {"_dropout_attention_backward", attention_backward},
});

}  // namespace

std::span<const NamedRule> product_rules() { return kProductRules; }

}  // namespace kiln
