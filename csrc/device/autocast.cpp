// torch.autocast, with the CPU's choice of precision for each operator.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "device/device.h"
#include "device/kernels.h"
#include "record/signature.h"

namespace kiln {
namespace {

using c10::DispatchKey;

// Any other operator that the CPU's autocast knows runs in float32.
constexpr auto kInLowPrecision = std::to_array<std::string_view>({
    "_addmm_activation",
    "_convolution",
    "_native_multi_head_attention",
    "_thnn_fused_gru_cell",
    "_thnn_fused_lstm_cell",
    "addbmm",
    "addmm",
    "baddbmm",
    "bmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_tbc",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "linalg_vecdot",
    "linear",
    "matmul",
    "mkldnn_rnn_layer",
    "mm",
    "prelu",
    "scaled_dot_product_attention",
});
constexpr auto kInWidestPrecision = std::to_array<std::string_view>({"cat", "index_copy", "stack"});

class CastingKernel final : public c10::OperatorKernel {
 public:
  explicit CastingKernel(std::string_view name)
      : is_low_(std::ranges::count(kInLowPrecision, name) > 0),
        is_widest_(std::ranges::count(kInWidestPrecision, name) > 0) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastPrivateUse1);
    const std::span args = std::span(*stack).last(handle.schema().arguments().size());
    const DType dtype = choose_dtype(args);
    for (c10::IValue& arg : args) {
      arg = map_tensors(arg, [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, kKiln);
      });
    }
    handle.callBoxed(stack);
  }

 private:
  DType choose_dtype(std::span<const c10::IValue> args) const {
    bool has_float = false;
    for (const c10::IValue& arg : args) {
      for_each_tensor(arg, [&](const at::Tensor& tensor) {
        has_float |= is_kiln(tensor) && tensor.scalar_type() == DType::Float;
      });
    }
    return is_low_ || (is_widest_ && !has_float) ? at::autocast::get_autocast_dtype(kKiln)
                                                 : DType::Float;
  }

  bool is_low_;
  bool is_widest_;
};

}  // namespace

void register_autocast() {
  at::autocast::set_autocast_dtype(kKiln, DType::BFloat16);
  new_library("_", DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = new_library("aten", DispatchKey::AutocastPrivateUse1);
  for (const c10::OperatorHandle& handle : operators_in("aten")) {
    const std::string_view name = without_namespace(handle.schema().name());
    // The CPU has a recurrent kernel of its own in place of these cells.
    const bool is_cell = name.starts_with("_thnn_fused") && name.ends_with("cell") &&
                         handle.schema().overload_name().empty();
    if (!is_cell && !handle.hasKernelForDispatchKey(DispatchKey::AutocastCPU)) continue;
    aten.impl(c10::toString(handle.operator_name()).c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CastingKernel>(name)));
  }
}

}  // namespace kiln
