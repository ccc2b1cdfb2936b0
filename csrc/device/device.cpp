#include "device/device.h"

#include <c10/core/DeviceType.h>
#include <c10/util/Exception.h>

#include "runtime/choose_target.h"
#include "runtime/context.h"

namespace kiln {

void register_recording() {
  [[maybe_unused]] static const bool registered = [] {
    TORCH_CHECK(!c10::is_privateuse1_backend_registered(),
                "kiln: PyTorch has room for one device from outside, and '",
                c10::get_privateuse1_backend(), "' has taken it");
    Context::instance();
    register_allocator();
    register_operators();
    return true;
  }();
}

void register_device(std::optional<std::string> target) {
  [[maybe_unused]] static const bool registered = [&] {
    register_recording();
    Context& context = Context::instance();
    const std::string name = target.value_or(context.settings(context.lock()).target);
    if (!name.empty() || target) context.place_device(target_type(name));
    c10::register_privateuse1_backend("kiln");
    register_backend();
    register_autocast();
    register_mixed_devices();
    register_collectives();
    prepare_autograd();
    return true;
  }();
  const c10::Device native = Context::instance().target().native_device();
  TORCH_CHECK(!target || target_type(*target) == native.type(), "kiln: the device is on ", native,
              " already. Choose its target in the first call of torch_kiln.device()");
}

}  // namespace kiln
