#include "cuda/attention.h"

#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "cuda/kernel_abi.h"

namespace kiln::cuda {
namespace {

using at::Tensor;

constexpr int64_t kAlignedElements = 8;
constexpr int64_t kMaxFlashWidth = 128;
constexpr int64_t kLogsumexpStep = 32;

// Both kernels read each row of the last dimension in aligned vectors.
Tensor with_aligned_rows(const Tensor& tensor) {
  const auto is_aligned = [](int64_t stride) { return stride % kAlignedElements == 0; };
  if (tensor.stride(-1) == 1 && std::ranges::all_of(tensor.strides().slice(0, 3), is_aligned) &&
      reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kMaxVectorBytes == 0)
    return tensor;
  Dims padded(tensor.sizes());
  padded.back() = round_up(padded.back(), kAlignedElements);
  return tensor.new_empty(padded).narrow(-1, 0, tensor.size(-1)).copy_(tensor);
}

// Zeros change no score, and give results that are cut off again.
Tensor with_whole_vectors(const Tensor& heads) {
  const int64_t missing = round_up(heads.size(3), kAlignedElements) - heads.size(3);
  return with_aligned_rows(missing == 0 ? heads : at::constant_pad_nd(heads, {0, missing}));
}

// The arguments that both directions have.
class Attention {
 public:
  Attention(c10::ArrayRef<c10::IValue> inputs, c10::ArrayRef<c10::IValue> options)
      : width(inputs[0].toTensor().size(3)),
        query(with_whole_vectors(inputs[0].toTensor())),
        key(with_whole_vectors(inputs[1].toTensor())),
        value(with_whole_vectors(inputs[2].toTensor())),
        is_causal(options[1].toBool()),
        mask(options[2].toOptional<Tensor>().value_or(Tensor())),
        scale(options[3].toOptional<double>().value_or(1 / std::sqrt(static_cast<double>(width)))),
        // Flash attention aligns a causal mask with the last key, and PyTorch's with the first.
        uses_flash(query.element_size() == 2 && !mask.defined() &&
                   query.size(3) <= kMaxFlashWidth &&
                   (!is_causal || query.size(2) == key.size(2))) {
    TORCH_CHECK(options[0].toDouble() == 0, "kiln: this attention operator takes no dropout");
    if (uses_flash) return;
    group = query.size(1) / key.size(1);
    for (Tensor* each : {&key, &value}) {
      if (group > 1) *each = each->unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
    }
    if (!mask.defined()) return;
    if (mask.dim() == 2) mask = mask.unsqueeze(0).unsqueeze(0);
    mask = with_aligned_rows(mask.expand({-1, -1, -1, key.size(2)}))
               .expand({query.size(0), query.size(1), query.size(2), key.size(2)});
  }

  Tensor trimmed(const Tensor& heads) const { return heads.narrow(3, 0, width); }
  Tensor sum_groups(const Tensor& heads) const {
    return trimmed(group == 1 ? heads : heads.unflatten(1, {-1, group}).sum(2));
  }

  int64_t width;
  Tensor query;
  Tensor key;
  Tensor value;
  bool is_causal;
  Tensor mask;
  double scale;
  bool uses_flash;
  int64_t group = 1;  // the times that each head of keys and values has been repeated
};

constexpr size_t kOptionCount = 4;

}  // namespace

void attend(const c10::OperatorHandle& /*op*/, torch::jit::Stack& stack) {
  const Attention call(torch::jit::last(stack, 3 + kOptionCount),
                       torch::jit::last(stack, kOptionCount));
  torch::jit::drop(stack, 3 + kOptionCount);
  if (call.uses_flash) {
    const auto results =
        at::_scaled_dot_product_flash_attention(call.query, call.key, call.value, 0, call.is_causal,
                                                /*return_debug_mask=*/false, call.scale);
    torch::jit::push(stack, call.trimmed(std::get<0>(results)), std::get<1>(results));
    return;
  }
  const auto results = at::_scaled_dot_product_efficient_attention(
      call.query, call.key, call.value,
      call.mask.defined() ? std::optional(call.mask) : std::nullopt,
      /*compute_log_sumexp=*/true, 0, call.is_causal, call.scale);
  torch::jit::push(stack, call.trimmed(std::get<0>(results)),
                   std::get<1>(results).narrow(2, 0, call.query.size(2)));
}

void attend_backward(const c10::OperatorHandle& /*op*/, torch::jit::Stack& stack) {
  const c10::ArrayRef<c10::IValue> args = torch::jit::last(stack, 6 + kOptionCount);
  const Attention call(args.slice(1), args.slice(6));
  // The kernels assume that these have the layout of their own results.
  const auto heads_inside = [](const c10::IValue& given) {
    const Tensor dense = with_whole_vectors(given.toTensor()).transpose(1, 2).contiguous();
    return dense.view(dense.sizes()).transpose(1, 2);
  };
  const Tensor grad = heads_inside(args[0]);
  const Tensor output = heads_inside(args[4]);
  const Tensor logsumexp = args[5].toTensor().contiguous();
  torch::jit::drop(stack, 6 + kOptionCount);

  const int64_t queries = call.query.size(2);
  // Without dropout, nothing reads it.
  const Tensor seed = logsumexp.new_empty({2}, call.uses_flash ? at::kUInt64 : at::kLong);
  if (call.uses_flash) {
    const auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_backward(
        grad, call.query, call.key, call.value, output, logsumexp, {}, {}, queries,
        call.key.size(2), 0, call.is_causal, seed, seed, call.scale);
    torch::jit::push(stack, call.trimmed(of_query), call.trimmed(of_key), call.trimmed(of_value));
    return;
  }
  const Tensor padded =
      at::constant_pad_nd(logsumexp, {0, round_up(queries, kLogsumexpStep) - queries},
                          std::numeric_limits<double>::infinity());
  const auto [of_query, of_key, of_value, of_mask] =
      at::_scaled_dot_product_efficient_attention_backward(
          grad, call.query, call.key, call.value, call.mask, output, padded.view(padded.sizes()),
          seed, seed, 0, {true, true, true, false}, call.is_causal, call.scale);
  torch::jit::push(stack, call.trimmed(of_query), call.sum_groups(of_key),
                   call.sum_groups(of_value));
}

}  // namespace kiln::cuda
