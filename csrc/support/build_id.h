#pragma once

#include <string>

namespace kiln {

// The linker's hash of this binary, which includes LLVM.
std::string build_id();

}  // namespace kiln
