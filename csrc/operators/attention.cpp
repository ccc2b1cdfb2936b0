// Scaled dot-product attention, with and without dropout.
#include <ATen/ExpandUtils.h>

#include <array>
#include <utility>

#include "operators/tables.h"

namespace kiln {
namespace {

// Of sizes [batch, heads, length, ...], with the length outside the heads in memory.
bool give_heads_inside(ShapeCall& call, Dims sizes, DType dtype) {
  std::swap(sizes[1], sizes[2]);
  Dims strides = row_major_strides(sizes);
  std::swap(sizes[1], sizes[2]);
  std::swap(strides[1], strides[2]);
  return call.give_strided(sizes, strides, dtype);
}

// Kiln's own operators for attention with dropout take a seed as their last argument. They replace
// eager's plain matmuls, and lay their results out as those do.
bool has_seed(const ShapeCall& call) { return call.has("seed"); }

bool is_plain_attention(const ShapeCall& call) {
  const at::Tensor& query = call.tensor("query");
  const at::Tensor& key = call.tensor("key");
  if (!is_real(query) || query.dim() != 4 || key.dim() != 4 || query.numel() == 0 ||
      key.numel() == 0 || (!has_seed(call) && call.value("dropout_p").toDouble() != 0)) {
    return false;
  }
  const at::Tensor& mask = call.tensor("attn_mask");
  const std::array scores{query.size(0), query.size(1), query.size(2), key.size(2)};
  if (mask.defined() && (mask.dtype() != query.dtype() || (mask.dim() != 2 && mask.dim() != 4) ||
                         !at::is_expandable_to(mask.sizes(), scores))) {
    return false;
  }
  return matches(key, {query.size(0), key.size(1), key.size(2), query.size(3)}, query) &&
         matches(call.tensor("value"), key) && query.size(1) % key.size(1) == 0;
}

bool attention_rule(ShapeCall& call) {
  if (!is_plain_attention(call)) return false;
  const at::Tensor& query = call.tensor("query");
  const DType dtype = query.scalar_type();
  const Dims strides = query.is_non_overlapping_and_dense()
                           ? Dims(query.strides())
                           : Dims(at::infer_dense_strides(query.sizes(), query.strides()));
  return call.mark_validated(dtype) &&
         (has_seed(call) ? call.give_like(query)
                         : call.give_strided(query.sizes(), strides, dtype)) &&
         give_heads_inside(call, Dims(query.sizes().slice(0, 3)),
                           dtype == DType::Double ? dtype : DType::Float);
}

bool attention_backward_rule(ShapeCall& call) {
  const at::Tensor& query = call.tensor("query");
  if (!is_plain_attention(call) || !matches(call.tensor("grad_out"), query)) return false;
  const at::Tensor& logsumexp = call.tensor("logsumexp");
  if (matches(call.tensor("out"), query) && logsumexp.defined() &&
      logsumexp.scalar_type() == DType::Float && logsumexp.sizes() == query.sizes().slice(0, 3))
    call.mark_validated(query.scalar_type());
  for (const ArgName arg : ArgNames{"query", "key", "value"}) {
    const at::Tensor& input = call.tensor(arg);
    if (!has_seed(call)) {
      give_heads_inside(call, Dims(input.sizes()), input.scalar_type());
    } else if (arg != "key" || input.size(1) != query.size(1)) {
      call.give_like(input);
    } else {
      // Eager's gradient has the layout of the transposed keys, unless it has to sum over heads.
      const IntArrayRef sizes = input.sizes();
      call.give_strided(sizes, {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], 1, sizes[2]},
                        input.scalar_type());
    }
  }
  return true;
}

// With its sizes broadcast to those of the scores.
View expanded_mask(const View& mask, const View& query, const View& key) {
  if (!mask) return mask;
  View expanded = mask.unsqueezed(first_dims(4 - mask.rank()));
  const Quantities sizes{query.sizes[0], query.sizes[1], query.sizes[2], key.sizes[2]};
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (expanded.sizes[dim] == 1) expanded.strides[dim] = 0;
  }
  expanded.sizes = sizes;
  return expanded;
}

bool is_dense_along(const View& view, size_t dim) {
  return view.strides[dim] == 1 || view.sizes[dim] == 1;
}

bool begin_attention(Lowerer& lowerer, Handwritten::Kind kind, ArgNames read, int results) {
  const View query = lowerer.tensor("query");
  if (!lowerer.is_validated() || !suits_handwritten(query)) return false;
  const View key = lowerer.tensor("key");
  HandwrittenDraft handwritten{
      .kind = kind, .dtype = query.dtype, .is_causal = lowerer.flag("is_causal")};
  handwritten.arrays = {lowerer.array(query), lowerer.array(key),
                        lowerer.array(lowerer.tensor("value")),
                        lowerer.array(expanded_mask(lowerer.tensor("attn_mask"), query, key)),
                        lowerer.array(lowerer.has("seed") ? lowerer.tensor("seed") : View())};
  for (const ArgName arg : read) handwritten.arrays.push_back(lowerer.array(lowerer.tensor(arg)));
  for (int index = 0; index < results; ++index) {
    const View result = lowerer.result(index);
    if (result.rank() == 4 && !is_dense_along(result, 2) && !is_dense_along(result, 3))
      return false;
    handwritten.arrays.push_back(lowerer.array(result, /*is_written=*/true));
  }
  lowerer.begin_handwritten(std::move(handwritten));
  lowerer.operand("dropout_p", DType::Double);
  lowerer.operand("scale", DType::Double);
  return true;
}

bool lower_attention(Lowerer& lowerer) {
  return begin_attention(lowerer, Handwritten::Kind::Attention, {}, 2);
}

bool lower_attention_backward(Lowerer& lowerer) {
  return begin_attention(lowerer, Handwritten::Kind::AttentionBackward,
                         {"out", "logsumexp", "grad_out"}, 3);
}

constexpr auto kAttentions = std::to_array<Entry>({
    {"_scaled_dot_product_flash_attention_for_cpu", attention_rule, lower_attention, 0,
     Role::Matmul},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward_rule,
     lower_attention_backward, 0, Role::Matmul},
    {"_dropout_attention", attention_rule, lower_attention, 0, Role::Matmul},
    {"_dropout_attention_backward", attention_backward_rule, lower_attention_backward, 0,
     Role::Matmul},
});

}  // namespace

std::span<const Entry> attention_operators() { return kAttentions; }

}  // namespace kiln
