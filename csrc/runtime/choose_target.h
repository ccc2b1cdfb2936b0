// The one place in the runtime that names a kind of hardware.
#pragma once

#include "compiler/target.h"
#include "runtime/settings.h"

namespace kiln {

std::unique_ptr<Target> choose_target(const Settings& settings);

}  // namespace kiln
