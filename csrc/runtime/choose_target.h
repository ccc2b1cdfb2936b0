// The one place that knows which targets there are.
#pragma once

#include "compiler/target.h"
#include "runtime/settings.h"

namespace kiln {

// For a name that a user gave. Throws c10::ValueError if no target has it.
c10::DeviceType target_type(std::string_view name);
// Whether there is a target for the tensors of such a device.
bool has_target(c10::DeviceType type);
// Without an index, for the current device of that type. Throws if the hardware is missing.
std::unique_ptr<Target> choose_target(c10::Device device, const Settings& settings);

}  // namespace kiln
