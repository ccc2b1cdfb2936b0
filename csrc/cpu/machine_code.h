// From LLVM IR to an object file, and from an object file to code that can be called.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "cpu/isa.h"

namespace llvm {
class Module;
}  // namespace llvm

namespace kiln::cpu {

// Returns a position-independent object file for `isa`, which the host need not be able to run.
// The module is neither verified nor optimised, and is left fit only to be destroyed. Only
// llvm.fmuladd is contracted. Callers serialise calls.
std::string compile_to_object(llvm::Module& module, Isa isa);

// An object file, linked against the process's libraries into one mapping of its own.
class LoadedCode {
 public:
  // Throws std::runtime_error if the object cannot be loaded or does not define `symbol`.
  LoadedCode(std::string_view object, const char* symbol);
  LoadedCode(const LoadedCode&) = delete;
  LoadedCode& operator=(const LoadedCode&) = delete;
  ~LoadedCode();

  void* entry() const { return entry_; }

 private:
  class Memory;

  std::unique_ptr<Memory> memory_;
  void* entry_ = nullptr;
};

}  // namespace kiln::cpu
