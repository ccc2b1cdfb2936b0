// Sends scaled_dot_product_attention to operators that need no full matrix of scores. The CPU's
// own take no dropout, so Kiln defines a pair that do.
#include "device/attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/matmul.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <limits>
#include <optional>
#include <tuple>

#include "compiler/philox.h"
#include "device/kernels.h"
#include "runtime/context.h"
#include "support/made_once.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// The arguments that attention and its gradient share.
struct AttentionOptions {
  double dropout;
  bool is_causal;
  OptionalTensor mask;
  std::optional<double> scale;
  Tensor seed;
};

// Attention in ATen's operators and with all its scores, on any device. It is the reference for the
// hand-written kernel, and provides higher-order derivatives.
class PlainAttention {
 public:
  PlainAttention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionOptions& options)
      : group_(query.size(1) / key.size(1)),
        scale_(options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))),
        dtype_(query.scalar_type()),
        query_(query.to(at::kFloat)),
        key_(key.to(at::kFloat).repeat_interleave(group_, 1)),
        value_(value.to(at::kFloat).repeat_interleave(group_, 1)),
        scores_(at::matmul(query_, key_.mT()) * scale_) {
    if (options.mask && options.mask->defined()) scores_ = scores_ + *options.mask;
    if (options.is_causal) {
      const Tensor is_later = query.new_ones(scores_.sizes().slice(2), at::kBool).triu(1);
      scores_ = scores_.masked_fill(is_later, -std::numeric_limits<double>::infinity());
    }
    weights_ = at::_safe_softmax(scores_, -1);
    factors_ = draw(options).to(query.device());
  }

  std::tuple<Tensor, Tensor> forward() const {
    const Tensor logsumexp = scores_.logsumexp(-1);
    return {at::matmul(weights_ * factors_, value_).to(dtype_),
            logsumexp.masked_fill(logsumexp.isneginf(), 0)};
  }

  Gradients backward(const Tensor& given) const {
    const Tensor grad = given.to(at::kFloat);
    const Tensor of_weights = at::matmul(grad, value_.mT()) * factors_;
    const Tensor of_scores =
        (of_weights - (of_weights * weights_).sum(-1, true)) * weights_ * scale_;
    const auto sum_groups = [&](const Tensor& heads) {
      return heads.unflatten(1, {-1, group_}).sum(2).to(dtype_);
    };
    return {at::matmul(of_scores, key_).to(dtype_), sum_groups(at::matmul(of_scores.mT(), query_)),
            sum_groups(at::matmul((weights_ * factors_).mT(), grad))};
  }

 private:
  Tensor draw(const AttentionOptions& options) const {
    const auto stream = options.seed.view(at::kLong).item<int64_t>();
    const auto kept = static_cast<float>(1 - options.dropout);
    Tensor factors = at::empty(scores_.sizes(), at::kFloat);
    auto* const data = factors.mutable_data_ptr<float>();
    for (int64_t index = 0; index < factors.numel(); ++index) {
      data[index] = philox::uniform<float>(index, stream, 0) < kept ? 1 / kept : 0;
    }
    return factors;
  }

  int64_t group_;
  double scale_;
  at::ScalarType dtype_;
  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor scores_;
  Tensor weights_;
  Tensor factors_;
};

std::tuple<Tensor, Tensor> plain_forward(const Tensor& query, const Tensor& key,
                                         const Tensor& value, double dropout, bool is_causal,
                                         const OptionalTensor& mask, std::optional<double> scale,
                                         const Tensor& seed) {
  return PlainAttention(query, key, value, {dropout, is_causal, mask, scale, seed}).forward();
}

Gradients plain_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                         const Tensor& value, const Tensor& /*output*/, const Tensor& /*logsumexp*/,
                         double dropout, bool is_causal, const OptionalTensor& mask,
                         std::optional<double> scale, const Tensor& seed) {
  return PlainAttention(query, key, value, {dropout, is_causal, mask, scale, seed}).backward(grad);
}

template <typename Function>
auto own_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Function>();
}

// PyTorch's hook for a device's own attention. Autograd saves the seventh result for the gradient.
std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>
forward(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
        double dropout, bool is_causal, bool /*return_debug_mask*/, std::optional<double> scale) {
  const auto& attend =
      made_once([] { return own_operator<decltype(plain_forward)>("_kiln::_dropout_attention"); });
  // Drawn on the device, so that a replay draws it again. Only its bits matter.
  const Tensor seed = query.new_empty({}, at::kDouble).uniform_();
  const auto [output, logsumexp] =
      attend.call(query, key, value, dropout, is_causal, mask, scale, seed);
  return {output, logsumexp, {}, {}, query.size(2), key.size(2), seed, {}, {}};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& given_mask, std::array<bool, 4> /*wanted*/, const Tensor& output,
    const Tensor& logsumexp, const Tensor& /*query_starts*/, const Tensor& /*key_starts*/,
    int64_t /*queries*/, int64_t /*keys*/, double dropout, bool is_causal, const Tensor& seed,
    const Tensor& /*offset*/, std::optional<double> scale) {
  const auto& differentiate = made_once(
      [] { return own_operator<decltype(plain_backward)>("_kiln::_dropout_attention_backward"); });
  const OptionalTensor mask = given_mask.defined() ? OptionalTensor(given_mask) : std::nullopt;
  const Gradients grads = c10::GradMode::is_enabled() || grad._fw_grad(0).defined()
                              ? plain_backward(grad, query, key, value, output, logsumexp, dropout,
                                               is_causal, mask, scale, seed)
                              : differentiate.call(grad, query, key, value, output, logsumexp,
                                                   dropout, is_causal, mask, scale, seed);
  return std::tuple_cat(grads, std::tuple<Tensor>());
}

// False under a functorch transform, a tensor subclass, a tracing mode or forward-mode AD.
bool is_ordinary(const Tensor& tensor) {
  return !torch_versions::is_subclass_like(tensor) && !tensor._fw_grad(0).defined();
}

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value,
               const OptionalTensor& mask, double dropout, bool is_causal,
               std::optional<double> scale, bool enable_gqa) {
  // An accelerator's own kernels take no doubles and no mask of another precision, and cannot draw
  // from the device's generator.
  const bool has_wider_mask =
      mask && mask->defined() && mask->is_floating_point() && mask->dtype() != query.dtype();
  if ((dropout != 0 || query.scalar_type() == at::kDouble || has_wider_mask) &&
      Context::instance().target().accelerator() != nullptr)
    return static_cast<int64_t>(at::SDPBackend::math);
  const bool may_drop = dropout > 0 && dropout < 1 && query.scalar_type() != at::kDouble &&
                        is_ordinary(query) && is_ordinary(key) && is_ordinary(value) &&
                        (!mask || !mask->defined() || (is_ordinary(*mask) && !is_causal));
  const int64_t choice = at::native::_fused_sdp_choice_cpp(
      query, key, value, mask, may_drop ? 0 : dropout, is_causal, scale, enable_gqa);
  const bool is_flash = choice == static_cast<int64_t>(at::SDPBackend::flash_attention);
  return may_drop && is_flash ? static_cast<int64_t>(at::SDPBackend::overrideable) : choice;
}

}  // namespace

void register_attention(torch::Library& aten) {
  static auto* const own =
      new torch::Library(torch::Library::DEF, "_kiln", std::nullopt, __FILE__, __LINE__);
  own->def(
      "_dropout_attention(Tensor query, Tensor key, Tensor value, float dropout_p, bool is_causal, "
      "Tensor? attn_mask, float? scale, Tensor seed) -> (Tensor, Tensor)",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(plain_forward)));
  own->def(
      "_dropout_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor "
      "out, Tensor logsumexp, float dropout_p, bool is_causal, Tensor? attn_mask, float? scale, "
      "Tensor seed) -> (Tensor, Tensor, Tensor)",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(plain_backward)));

  aten.impl("_scaled_dot_product_fused_attention_overrideable", TORCH_FN(forward));
  // Above autograd too, which then differentiates its parts.
  for (torch::Library* level :
       {&aten, &new_library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    level->impl("_scaled_dot_product_fused_attention_overrideable_backward", TORCH_FN(backward));
  }
  aten.impl("_fused_sdp_choice", TORCH_FN(choose));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
}

}  // namespace kiln
