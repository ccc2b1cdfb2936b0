// torch.autocast, with the CPU's choice of precision for each operator.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/lstm_native.h>

#include <algorithm>

#include "device/device.h"
#include "device/kernels.h"
#include "record/host_operands.h"

namespace kiln {
namespace {

using c10::DispatchKey;

// Any other operator that the CPU's autocast knows runs in float32.
constexpr auto kInLowPrecision = std::to_array<std::string_view>({
    "_addmm_activation",
    "_convolution",
    "_native_multi_head_attention",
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
    upload_operands(args);
    const DType dtype = choose_dtype(args);
    for (c10::IValue& arg : args) {
      arg = map_tensors(arg, [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, kKiln);
      });
    }
    handle.callBoxed(stack);
  }

 private:
  // Only kiln tensors are cast, and most of these operators need one dtype.
  static void upload_operands(std::span<c10::IValue> args) {
    for (c10::IValue& arg : args) {
      arg = map_tensors(arg, [](const at::Tensor& tensor) {
        return tensor.is_floating_point() && tensor.dim() > 0 ? operand_on_device(tensor) : tensor;
      });
    }
  }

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

bool onednn_runs_lstm(const at::Tensor& input) {
  const auto cpu_has = [](const char* name) {
    const std::optional<c10::OperatorHandle> query =
        c10::Dispatcher::singleton().findSchema({name, ""});
    torch::jit::Stack stack;
    if (query) query->callBoxed(stack);
    return query && stack.back().toBool();
  };
  if (!at::Context::hasMKLDNN() || !at::globalContext().userEnabledMkldnn() || input.numel() == 0)
    return false;
  const DType dtype = input.scalar_type();
  return dtype == DType::Float ||
         (dtype == DType::BFloat16 && cpu_has("mkldnn::_is_mkldnn_bf16_supported")) ||
         (dtype == DType::Half && !c10::GradMode::is_enabled() &&
          cpu_has("mkldnn::_is_mkldnn_fp16_supported"));
}

// Recurrent layers cast only for their matmuls, so their state keeps its dtype. But the CPU gives
// an LSTM without a projection to oneDNN, and autocast then casts the state too.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm(const at::Tensor& given, at::TensorList state,
                                                    at::TensorList weights, bool has_biases,
                                                    int64_t layers, double dropout, bool trains,
                                                    bool is_bidirectional, bool is_batch_first) {
  const at::Tensor input = operand_on_device(given);
  std::vector<at::Tensor> cast = operands_on_device(state);
  if (state.size() == 2 && state[0].sizes() == state[1].sizes() && onednn_runs_lstm(input)) {
    for (at::Tensor& part : cast)
      part = at::autocast::cached_cast(at::autocast::get_autocast_dtype(kKiln), part, kKiln);
  }
  return at::native::lstm(input, cast, operands_on_device(weights), has_biases, layers, dropout,
                          trains, is_bidirectional, is_batch_first);
}

}  // namespace

void register_autocast() {
  at::autocast::set_autocast_dtype(kKiln, DType::BFloat16);
  new_library("_", DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = new_library("aten", DispatchKey::AutocastPrivateUse1);
  aten.impl("lstm.input", TORCH_FN(lstm));
  for (const c10::OperatorHandle& handle : operators_in("aten")) {
    const std::string_view name = without_namespace(handle.schema().name());
    if (!handle.hasKernelForDispatchKey(DispatchKey::AutocastCPU)) continue;
    aten.impl(c10::toString(handle.operator_name()).c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CastingKernel>(name)));
  }
}

}  // namespace kiln
