// The host's CPU as a target.
#pragma once

#include <memory>

#include "compiler/target.h"
#include "cpu/isa.h"

namespace kiln::cpu {

// With `print_ir`, each kernel's LLVM IR goes to standard error.
std::unique_ptr<Target> make_target(Isa isa, Extensions extensions, bool print_ir);

}  // namespace kiln::cpu
