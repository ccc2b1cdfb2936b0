// Gives every operator its kernel for the device.
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>

#include "device/device.h"
#include "device/kernels.h"
#include "record/immediate.h"
#include "record/recorder.h"

namespace kiln {
namespace {

using c10::DispatchKey;

class RecordingKernel final : public c10::OperatorKernel {
 public:
  explicit RecordingKernel(const c10::OperatorHandle& handle) : handle_(handle) {}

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

// Operators from outside ATen can be defined and removed at any time, so nothing is kept.
void run_other_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  run_at_once(Signature(handle), *stack);
}

// The others have a kernel for every device that calls simpler operators, which are then recorded:
// that is how factories, `_foreach_*` and the gradients of views come to fuse.
bool is_recorded(const c10::OperatorHandle& handle) {
  constexpr std::string_view kPrefix = "aten::";
  const std::string name = c10::toString(handle.operator_name());
  if (!name.starts_with(kPrefix) || handle.hasKernelForDispatchKey(DispatchKey::PrivateUse1))
    return false;
  const Effects effects = find_effects(std::string_view(name).substr(kPrefix.size()));
  return effects.has(Effects::RecordWhole) ||
         (handle.hasKernelForDispatchKey(DispatchKey::CPU) && !effects.has(Effects::Decompose));
}

// Never destroyed, which would remove its kernels.
torch::Library& new_library(const char* name_space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

}  // namespace

void register_operators() {
  torch::Library& aten = new_library("aten", DispatchKey::PrivateUse1);
  register_storage_kernels(aten);
  register_copy_kernels(aten);
  register_decompositions(aten);

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (!handle || !is_recorded(*handle)) continue;
    aten.impl(c10::toString(name).c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RecordingKernel>(*handle)));
  }
  new_library("_", DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<run_other_operator>());
}

}  // namespace kiln
