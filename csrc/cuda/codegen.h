// From a kernel's description to PTX.
#pragma once

#include <string>

#include "compiler/ir.h"

namespace kiln::cuda {

// The module defines kKernelSymbol. It needs no GPU, and runs on any from Ampere on.
std::string generate_ptx(const KernelSpec& spec, bool print_ir);

}  // namespace kiln::cuda
