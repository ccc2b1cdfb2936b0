#include "cuda/aten_calls.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <array>
#include <span>

#include "cuda/attention.h"
#include "cuda/index_checks.h"
#include "graph/layout.h"
#include "graph/tensor_lists.h"
#include "support/metrics.h"

namespace kiln::cuda {
namespace {

// CUDA takes more than 16 rows, and widths that are multiples of 8.
void multiply_bytes(const c10::OperatorHandle& /*op*/, torch::jit::Stack& stack) {
  constexpr int64_t kLeastRows = 24;
  constexpr int64_t kStep = 8;
  const at::Tensor right = torch::jit::pop(stack).toTensor();
  const at::Tensor left = torch::jit::pop(stack).toTensor();
  const int64_t depth = round_up(left.size(1), kStep);
  const auto padded = [&](const at::Tensor& rows, int64_t count) {
    const bool fits = rows.size(0) == count && rows.size(1) == depth;
    return (fits ? rows
                 : at::constant_pad_nd(rows, {0, depth - rows.size(1), 0, count - rows.size(0)}))
        .contiguous();
  };
  const at::Tensor product = at::_int_mm(padded(left, std::max(left.size(0), kLeastRows)),
                                         padded(right.t(), round_up(right.size(1), kStep)).t());
  stack.emplace_back(product.narrow(0, 0, left.size(0)).narrow(1, 0, right.size(1)));
}

// CUDA's kernel asserts on offsets that the generic one takes. That one is a matmul for each group.
void multiply_groups(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

bool are_byte_matrices(c10::ArrayRef<c10::IValue> args) {
  const auto is_matrix = [](const c10::IValue& arg) {
    const at::Tensor& tensor = arg.toTensor();
    return tensor.dim() == 2 && tensor.numel() > 0 && tensor.scalar_type() == at::kChar;
  };
  return args.size() == 2 && std::ranges::all_of(args, is_matrix) &&
         args[0].toTensor().size(1) == args[1].toTensor().size(0);
}

struct Adapter {
  std::string_view family;
  void (*run)(const c10::OperatorHandle&, torch::jit::Stack&);
  bool (*accepts)(c10::ArrayRef<c10::IValue>) = nullptr;  // the host runs the other calls
};

constexpr auto kAdapters = std::to_array<Adapter>({
    {"_scaled_dot_product_flash_attention_for_cpu", attend},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attend_backward},
    {"_int_mm", multiply_bytes, are_byte_matrices},
    {"_grouped_mm", multiply_groups},
});

constexpr auto kAlwaysOnHost = std::to_array<std::string_view>({
    // CUDA's kernels assert on bad values.
    "_assert_async",
    "bernoulli",
    "binary_cross_entropy",
    "masked_scatter",
    "max_unpool2d",
    "max_unpool3d",
    "multilabel_margin_loss_forward",
    "multinomial",
    "normal",
    "poisson",
    "repeat_interleave",
    // They trust their pivots.
    "linalg_ldl_solve",
    "linalg_lu_solve",
    "lu_unpack",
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
  const bool has_adapter = adapter != kAdapters.end();
  if (has_adapter &&
      (adapter->accepts == nullptr || adapter->accepts(torch::jit::last(stack, args.size())))) {
    adapter->run(op, stack);
  } else if (has_adapter || needs_host(op, args)) {
    HostCall(device).run(op, stack);
  } else {
    if (schema.name().starts_with("aten::")) move_numbers(device, args);
    op.callBoxed(stack);
  }
}

bool suits_graph(const Operator& op) {
  const std::string_view family = family_of(op.handle->schema());
  const auto* adapter = std::ranges::find(kAdapters, family, &Adapter::family);
  if (adapter != kAdapters.end()) return adapter->run == attend || adapter->run == attend_backward;
  const bool is_unlowered_pointwise =
      op.lowering == nullptr && op.handle->hasTag(at::Tag::pointwise);
  return has_gpu_kernel(*op.handle) && (op.is_heavy() || op.role == Role::Upsampling ||
                                        is_unlowered_pointwise || is_among(kCapturable, family));
}

}  // namespace kiln::cuda
