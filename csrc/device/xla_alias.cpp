// Makes the device type XLA mean kiln. No XLA tensor ever exists: what asks for one gets a kiln
// tensor, so only factories and `to` need kernels.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device/device.h"
#include "device/kernels.h"
#include "record/tensor.h"

namespace kiln {
namespace {

using c10::DispatchKey;

bool rename_devices(const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
  bool has_renamed = false;
  for (c10::IValue& arg : std::span(stack).last(handle.schema().arguments().size())) {
    if (!arg.isDevice() || !arg.toDevice().is_xla()) continue;
    arg = c10::Device(kKiln, std::max<c10::DeviceIndex>(arg.toDevice().index(), 0));
    has_renamed = true;
  }
  return has_renamed;
}

void make_on_kiln(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(rename_devices(handle, *stack), "kiln: ", handle.schema().name(),
                              " got a real XLA tensor");
  handle.callBoxed(stack);
}

// Otherwise a kiln tensor would be copied to the device that it is on already.
void move_to_kiln(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  rename_devices(handle, *stack);
  handle.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

}  // namespace

void register_xla_alias() {
  [[maybe_unused]] static const bool registered = [] {
    TORCH_CHECK(!c10::impl::hasDeviceGuardImpl(c10::kXLA),
                "kiln: the real torch_xla has been loaded, and owns the device 'xla'");
    c10::impl::registerDeviceGuard(c10::kXLA, new c10::impl::NoOpDeviceGuardImpl<c10::kXLA>);
    new_library("_", DispatchKey::XLA)
        .fallback(torch::CppFunction::makeFromBoxedFunction<make_on_kiln>());
    for (const DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
      torch::Library& aten = new_library("aten", key);
      for (const char* name : {"to.device", "to.dtype_layout"}) {
        aten.impl(name, torch::CppFunction::makeFromBoxedFunction<move_to_kiln>());
      }
    }
    return true;
  }();
}

}  // namespace kiln
