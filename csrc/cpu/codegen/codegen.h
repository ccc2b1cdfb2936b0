// From a kernel's description to its object code.
#pragma once

#include <string>

#include "compiler/ir.h"
#include "cpu/isa.h"

namespace kiln::cpu {

// The object defines kKernelSymbol, a KernelEntry. Callers serialise calls.
std::string generate_object(const KernelSpec& spec, Isa isa, bool print_ir);

}  // namespace kiln::cpu
