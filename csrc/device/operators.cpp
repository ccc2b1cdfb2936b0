// Gives every operator its kernel for the device.
#include <ATen/core/dispatch/Dispatcher.h>

#include <list>
#include <memory>

#include "capture/tracer.h"
#include "capture/tracing_kernel.h"
#include "device/attention.h"
#include "device/device.h"
#include "device/kernels.h"
#include "device/packed_sequences.h"
#include "record/immediate.h"
#include "record/recorder.h"

namespace kiln {
namespace {

using c10::DispatchKey;

class RecordingKernel final : public c10::OperatorKernel {
 public:
  explicit RecordingKernel(c10::OperatorHandle handle) : handle_(std::move(handle)) {}

  void operator()(const c10::OperatorHandle& /*handle*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    // A program uses a few dozen of the operators.
    std::call_once(digested_, [this] { signature_ = std::make_unique<Signature>(handle_); });
    record(*signature_, *stack);
  }

 private:
  c10::OperatorHandle handle_;
  std::once_flag digested_;
  std::unique_ptr<Signature> signature_;
};

// Operators from outside ATen can be defined and removed at any time, so nothing is cached.
void run_other_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  run_at_once(Signature(handle), *stack);
}

void refuse_quantized(const c10::OperatorHandle& handle, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "kiln: ", handle.schema().name(),
                              " needs a quantized tensor, which the device does not have. Keep it "
                              "on the CPU, or dequantize() it first");
}

// The others have a kernel for every device that calls simpler operators, which are then recorded:
// that is how factories, `_foreach_*` and the gradients of views come to fuse.
bool is_recorded(const c10::OperatorHandle& handle) {
  if (handle.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) return false;
  const int effects = find_entry(handle.schema()).effects;
  return (effects & RecordWhole) != 0 ||
         (handle.hasKernelForDispatchKey(DispatchKey::CPU) && (effects & Decompose) == 0);
}

void record_each(torch::Library& library, std::span<const c10::OperatorHandle> operators) {
  for (const c10::OperatorHandle& handle : operators) {
    if (!is_recorded(handle)) continue;
    library.impl(
        c10::toString(handle.operator_name()).c_str(),
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RecordingKernel>(handle)));
  }
}

// A sparse or nested layout. Its operators run at once on the CPU's kernels.
struct Layout {
  DispatchKey key;
  DispatchKey cpu_key;
};

constexpr auto kLayouts = std::to_array<Layout>({
    {DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU},
    {DispatchKey::SparseCsrPrivateUse1, DispatchKey::SparseCsrCPU},
    {DispatchKey::NestedTensorPrivateUse1, DispatchKey::NestedTensorCPU},
});

// For those layouts, these kernels only handle the parts through other operators, so they serve any
// device as they are.
constexpr auto kDeviceNeutral = std::to_array<std::string_view>({
    "_coalesced_",
    "_dimI",
    "_dimV",
    "_indices",
    "_nested_tensor_size",
    "_nested_tensor_storage_offsets",
    "_nested_tensor_strides",
    "_nnz",
    "_sparse_coo_tensor_with_dims",
    "_sparse_coo_tensor_with_dims_and_tensors",
    "_to_copy",
    "_values",
    "alias",
    "ccol_indices",
    "clone",
    "col_indices",
    "copy_",
    "copy_sparse_to_sparse_",
    "crow_indices",
    "dense_dim",
    "detach",
    "empty",
    "empty_like",
    "indices",
    "is_coalesced",
    "is_pinned",
    "resize_",
    "resize_as_sparse_",
    "row_indices",
    "sparse_dim",
    "sparse_resize_",
    "sparse_resize_and_clear_",
    "values",
    "zero_",
    "zeros",
});

void run_as_on_cpu(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const auto* layout = std::ranges::find(kLayouts, keys.highestPriorityTypeId(), &Layout::key);
  handle.callBoxedForDispatchKey(layout->cpu_key, *stack);
}

void register_layout(const Layout& layout, std::span<const c10::OperatorHandle> operators) {
  torch::Library& aten = new_library("aten", layout.key);
  for (const c10::OperatorHandle& handle : operators) {
    if (!handle.hasKernelForDispatchKey(layout.cpu_key)) continue;
    const bool is_neutral =
        std::ranges::count(kDeviceNeutral, without_namespace(handle.schema().name())) > 0;
    aten.impl(c10::toString(handle.operator_name()).c_str(),
              is_neutral ? torch::CppFunction::makeFromBoxedFunction<run_as_on_cpu>()
                         : torch::CppFunction::makeFromBoxedFunction<run_other_operator>());
  }
  new_library("_", layout.key)
      .fallback(torch::CppFunction::makeFromBoxedFunction<run_other_operator>());
}

}  // namespace

std::vector<c10::OperatorHandle> operators_in(std::string_view name_space) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> operators;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (handle && name.getNamespace() == name_space) operators.push_back(*handle);
  }
  return operators;
}

torch::Library& new_library(const char* name_space, DispatchKey key) {
  static auto* const libraries = new std::list<torch::Library>;
  return libraries->emplace_back(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

void register_operators() {
  torch::Library& aten = new_library("aten", DispatchKey::PrivateUse1);
  register_storage_kernels(aten);
  register_copy_kernels(aten);
  register_decompositions(aten);
  register_attention(aten);
  register_recurrent_layers(aten);
  register_packed_sequences(aten);
  define_decoding_operators();
  register_quantized_matmuls();

  const std::vector<c10::OperatorHandle> operators = operators_in("aten");
  record_each(aten, operators);
  record_each(new_library("_kiln", DispatchKey::PrivateUse1), operators_in("_kiln"));
  new_library("_", DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<run_other_operator>());
  new_library("_", DispatchKey::QuantizedPrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<refuse_quantized>());
  for (const Layout& layout : kLayouts) register_layout(layout, operators);
  new_library("_", Tracer::kKey).fallback(make_tracing_fallback());
}

}  // namespace kiln
