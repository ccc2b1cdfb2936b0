#include "cuda/aten_calls.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <array>
#include <span>

#include "cuda/attention.h"
#include "cuda/index_checks.h"
#include "graph/tensor_lists.h"
#include "support/metrics.h"

namespace kiln::cuda {
namespace {

struct Adapter {
  std::string_view family;
  void (*run)(torch::jit::Stack&);
};

constexpr auto kAdapters = std::to_array<Adapter>({
    {"_scaled_dot_product_flash_attention_for_cpu", attend},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attend_backward},
});

constexpr auto kAlwaysOnHost = std::to_array<std::string_view>({
    // CUDA's kernels assert on bad values.
    "_assert_async",
    "binary_cross_entropy",
    "masked_scatter",
    "max_unpool2d",
    "max_unpool3d",
    "multilabel_margin_loss_forward",
    "multinomial",
    "poisson",
    "repeat_interleave",
    // What the forward pass saves differs from the CPU's.
    "log_sigmoid_backward",
    "log_sigmoid_forward",
});

// In 16 bits, CUDA saves these statistics in another dtype than the CPU, whose rules Kiln follows.
constexpr auto kNorms = std::to_array<std::string_view>({
    "native_batch_norm",
    "native_batch_norm_backward",
    "native_group_norm",
    "native_group_norm_backward",
    "native_layer_norm",
    "native_layer_norm_backward",
});

// Beside matmuls, convolutions and attention.
constexpr auto kCapturable = std::to_array<std::string_view>({
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool2d_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "cumprod",
    "cumsum",
    "max_pool2d_with_indices",
    "sort",
    "topk",
});

bool is_among(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool has_gpu_kernel(const c10::OperatorHandle& op) {
  return op.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA) ||
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

// Batch norm's schema does not say that it writes its statistics.
bool is_written(const c10::Argument& argument) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

bool needs_host(const c10::OperatorHandle& op, std::span<const c10::IValue> args) {
  const c10::FunctionSchema& schema = op.schema();
  if (!has_gpu_kernel(op)) return true;
  // Other libraries' operators get their arguments as they are.
  if (!schema.name().starts_with("aten::")) return false;
  const std::string_view family = family_of(schema);
  if (is_among(kAlwaysOnHost, family)) return true;
  if (is_among(kNorms, family) && args[0].toTensor().element_size() == 2) return true;
  bool has_host_operand = false;
  for (size_t at = 0; at < args.size(); ++at) {
    has_host_operand |= args[at].isGenerator() && args[at].toGenerator().defined() &&
                        args[at].toGenerator().device().is_cpu();
    for_each_tensor(args[at], [&](const at::Tensor& tensor) {
      has_host_operand |= tensor.is_cpu() && is_written(schema.arguments()[at]);
    });
  }
  return has_host_operand ||
         has_suspect_index(schema, c10::ArrayRef<c10::IValue>(args.data(), args.size()));
}

class HostCall {
 public:
  explicit HostCall(c10::Device device) : device_(device) {}

  void run(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op.schema();
    counter("host::" + std::string(family_of(schema))).add();
    const std::span<c10::IValue> args = std::span(stack).last(schema.arguments().size());
    for (size_t at = 0; at < args.size(); ++at)
      args[at] = on_host(args[at], is_written(schema.arguments()[at]));
    op.callBoxed(stack);
    for (const auto& [given, copy, is_written] : operands_) {
      if (!is_written || given.is_same(copy)) continue;
      if (given.sizes() != copy.sizes()) given.resize_(copy.sizes());
      given.copy_(copy);
    }
    for (c10::IValue& result : std::span(stack).last(schema.returns().size()))
      result = map_tensors(result, [&](const at::Tensor& tensor) { return on_device(tensor); });
  }

 private:
  struct Operand {
    at::Tensor given;
    at::Tensor copy;
    bool is_written;
  };

  c10::IValue on_host(const c10::IValue& value, bool writes) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isGenerator() && value.toGenerator().defined() &&
        !value.toGenerator().device().is_cpu())
      return at::detail::createCPUGenerator(value.toGenerator().current_seed());
    return map_tensors(value, [&](const at::Tensor& tensor) {
      const auto known = std::ranges::find_if(
          operands_, [&](const Operand& operand) { return operand.given.is_same(tensor); });
      if (known == operands_.end())
        return operands_.emplace_back(Operand{tensor, tensor.cpu(), writes}).copy;
      known->is_written |= writes;
      return known->copy;
    });
  }

  at::Tensor on_device(const at::Tensor& result) const {
    const auto known = std::ranges::find_if(
        operands_, [&](const Operand& operand) { return operand.copy.is_same(result); });
    return known != operands_.end() ? known->given : result.to(device_);
  }

  c10::Device device_;
  std::vector<Operand> operands_;
};

// Not every operator takes a number as a CPU tensor. Filling one needs no transfer.
void move_numbers(c10::Device device, std::span<c10::IValue> args) {
  for (c10::IValue& arg : args) {
    if (!arg.isTensor() || !arg.toTensor().defined()) continue;
    const at::Tensor& tensor = arg.toTensor();
    if (tensor.is_cpu() && tensor.dim() == 0 && !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      arg = at::full({}, tensor.item(), tensor.options().device(device));
  }
}

}  // namespace

void call_on(c10::Device device, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> args = std::span(stack).last(schema.arguments().size());
  const auto* adapter = std::ranges::find(kAdapters, family_of(schema), &Adapter::family);
  if (adapter != kAdapters.end()) {
    adapter->run(stack);
  } else if (needs_host(op, args)) {
    HostCall(device).run(op, stack);
  } else {
    if (schema.name().starts_with("aten::")) move_numbers(device, args);
    op.callBoxed(stack);
  }
}

bool suits_graph(const Operator& op) {
  const std::string_view family = family_of(op.handle->schema());
  if (std::ranges::count(kAdapters, family, &Adapter::family) > 0) return true;
  const bool is_unlowered_pointwise =
      op.lowering == nullptr && op.handle->hasTag(at::Tag::pointwise);
  return has_gpu_kernel(*op.handle) && (op.is_heavy() || op.role == Role::Upsampling ||
                                        is_unlowered_pointwise || is_among(kCapturable, family));
}

}  // namespace kiln::cuda
