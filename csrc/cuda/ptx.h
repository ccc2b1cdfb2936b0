// LLVM's NVPTX back end.
#pragma once

#include <string>

namespace llvm {
class Function;
class Module;
}  // namespace llvm

namespace kiln::cuda {

// A kernel with no body yet, whose one argument is an array of `words`, passed by value.
llvm::Function& declare_kernel(llvm::Module& module, size_t words);

// The module is left fit only to be destroyed. Only llvm.fmuladd is contracted.
std::string compile_to_ptx(llvm::Module& module);

}  // namespace kiln::cuda
