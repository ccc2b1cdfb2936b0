#include "attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cmath>
#include <limits>

namespace stand_in {
namespace {

using at::Tensor;
using c10::IValue;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kVectorBytes = 16;
constexpr int64_t kLogsumexpStep = 32;

void check_rows(const Tensor& tensor) {
  TORCH_CHECK(tensor.dim() == 4 && tensor.stride(3) == 1, "the last dimension must be contiguous");
  TORCH_CHECK(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kVectorBytes == 0,
              "misaligned");
  for (int64_t dim = 0; dim < 3; ++dim) {
    TORCH_CHECK(
        tensor.size(dim) == 1 || tensor.stride(dim) * tensor.element_size() % kVectorBytes == 0,
        "a stride is not correctly aligned");
  }
}

Tensor with_heads_inside(const Tensor& tensor, const Tensor& like) {
  return tensor.to(like.scalar_type()).transpose(1, 2).contiguous().transpose(1, 2);
}

class Plain {
 public:
  Plain(bool is_flash, const IValue* inputs, const IValue& bias, const IValue& dropout,
        const IValue& is_causal, const IValue& scale)
      : like_(inputs[0].toTensor()),
        group_(like_.size(1) / inputs[1].toTensor().size(1)),
        scale_(
            scale.toOptional<double>().value_or(1 / std::sqrt(static_cast<double>(like_.size(3))))),
        query_(like_.to(at::kFloat)),
        key_(inputs[1].toTensor().to(at::kFloat).repeat_interleave(group_, 1)),
        value_(inputs[2].toTensor().to(at::kFloat).repeat_interleave(group_, 1)),
        scores_(query_.matmul(key_.mT()) * scale_) {
    for (int at = 0; at < 3; ++at) check_rows(inputs[at].toTensor());
    TORCH_CHECK(dropout.toDouble() == 0, "dropout is not emulated");
    TORCH_CHECK(like_.size(3) * like_.element_size() % kVectorBytes == 0,
                "no kernel for this width");
    TORCH_CHECK(is_flash ? like_.element_size() == 2 : like_.element_size() <= 4 && group_ == 1,
                "no kernel for this dtype, or for grouped heads");
    if (const Tensor mask = bias.toOptional<Tensor>().value_or(Tensor()); mask.defined()) {
      check_rows(mask);
      TORCH_CHECK(mask.sizes() == scores_.sizes() && mask.dtype() == like_.dtype(), "a wrong bias");
      scores_ += mask;
    }
    if (!is_causal.toBool()) return;
    const int64_t diagonal = is_flash ? key_.size(2) - query_.size(2) : 0;
    scores_.masked_fill_(scores_.new_ones(scores_.sizes().slice(2), at::kBool).triu(diagonal + 1),
                         -kInfinity);
  }

  Tensor output() const {
    return with_heads_inside(at::_safe_softmax(scores_, -1).matmul(value_), like_);
  }

  Tensor logsumexp(int64_t step) const {
    const Tensor sums = scores_.logsumexp(-1);
    return at::constant_pad_nd(sums.masked_fill(sums.isneginf(), 0),
                               {0, (step - sums.size(2) % step) % step}, kInfinity);
  }

  // From the saved results, as the real kernels do.
  torch::jit::Stack gradients(const IValue& given, const IValue& output, const IValue& logsumexp,
                              int64_t step) const {
    const Tensor& sums = logsumexp.toTensor();
    TORCH_CHECK(
        sums.is_contiguous() && sums.scalar_type() == at::kFloat && sums.size(2) % step == 0,
        "LSE is not correctly aligned");
    TORCH_CHECK(output.toTensor().transpose(1, 2).is_contiguous(), "the output has another layout");
    const Tensor grad = given.toTensor().to(at::kFloat);
    const Tensor weights = (scores_ - sums.narrow(2, 0, query_.size(2)).unsqueeze(3)).exp();
    const Tensor of_scores =
        weights * (grad.matmul(value_.mT()) - (grad * output.toTensor()).sum(-1, true)) * scale_;
    const auto summed = [&](const Tensor& heads) {
      return with_heads_inside(heads.unflatten(1, {-1, group_}).sum(2), like_);
    };
    return {with_heads_inside(of_scores.matmul(key_), like_), summed(of_scores.mT().matmul(query_)),
            summed(weights.mT().matmul(grad))};
  }

 private:
  Tensor like_;
  int64_t group_;
  double scale_;
  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor scores_;
};

}  // namespace

bool run_attention(const std::string& name, torch::jit::Stack& stack) {
  const torch::jit::Stack args = stack;
  const auto seed = [&] { return args[0].toTensor().new_zeros({}, at::kLong); };
  if (name == "aten::_scaled_dot_product_flash_attention") {
    const Plain plain(true, args.data(), {}, args[3], args[4], args[6]);
    stack = {plain.output(),
             plain.logsumexp(1),
             Tensor(),
             Tensor(),
             args[0].toTensor().size(2),
             args[1].toTensor().size(2),
             seed(),
             seed(),
             seed()};
  } else if (name == "aten::_scaled_dot_product_efficient_attention") {
    const Plain plain(false, args.data(), args[3], args[5], args[6], args[7]);
    const Tensor sums = plain.logsumexp(kLogsumexpStep);
    stack = {plain.output(), args[4].toBool() ? sums : sums.narrow(2, 0, 0), seed(), seed()};
  } else if (name == "aten::_scaled_dot_product_flash_attention_backward") {
    stack = Plain(true, &args[1], {}, args[10], args[11], args[14])
                .gradients(args[0], args[4], args[5], 1);
  } else if (name == "aten::_scaled_dot_product_efficient_attention_backward") {
    stack = Plain(false, &args[1], args[4], args[9], args[11], args[12])
                .gradients(args[0], args[5], args[6], kLogsumexpStep);
    stack.emplace_back(Tensor());
  } else {
    return false;
  }
  return true;
}

}  // namespace stand_in
