#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/ones_like.h>

#include <tuple>

#include "device/kernels.h"

namespace kiln {
namespace {

using at::Tensor;

// The mask comes from the device's generator, and the whole is one kernel.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double probability,
                                   std::optional<bool> trains) {
  const at::TensorOptions of_mask = input.options().dtype(at::kBool);
  if (!trains.value_or(true)) return {input.clone(), at::ones_like(input, of_mask)};
  const double kept = 1 - probability;
  const Tensor mask = at::empty_like(input, of_mask).bernoulli_(kept);
  return {at::native_dropout_backward(input, mask, kept == 0 ? 0 : 1 / kept), mask};
}

Tensor clone_now(const Tensor& self) { return self.clone(); }

}  // namespace

void register_decompositions(torch::Library& library) {
  library.impl("native_dropout", TORCH_FN(dropout));
  library.impl("_lazy_clone", TORCH_FN(clone_now));

  // Without this, attention is 14 small operators instead of the CPU's flash kernel.
  library.impl("_fused_sdp_choice", TORCH_FN(at::native::_fused_sdp_choice_cpp));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      at::native::_fused_sdp_choice_cpp);
}

}  // namespace kiln
