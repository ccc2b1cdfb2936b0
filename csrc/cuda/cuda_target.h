#pragma once

#include "compiler/target.h"

namespace kiln::cuda {

// With a negative index, for PyTorch's current GPU. Throws if there is none that Kiln can use.
std::unique_ptr<Target> make_target(c10::DeviceIndex index, bool print_ir);

}  // namespace kiln::cuda
