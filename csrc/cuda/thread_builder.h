// An IR builder for the code of one GPU thread. Each value is a vector of one lane, so that the
// primitives are shared with the CPU.
#pragma once

#include "codegen/builder.h"

namespace kiln::cuda {

using Values = llvm::SmallVector<llvm::Value*, 8>;

class ThreadBuilder : public codegen::Builder {
 public:
  explicit ThreadBuilder(llvm::Function& function);

  // A word of the kernel's argument.
  llvm::Value* word(llvm::Value* index);
  llvm::Value* word(size_t index) { return word(getInt64(index)); }
  llvm::Value* field(size_t byte_offset) { return word(byte_offset / sizeof(int64_t)); }
  // By the Divisor that starts at word `first`.
  std::pair<llvm::Value*, llvm::Value*> divide(llvm::Value* dividend, llvm::Value* first);

  llvm::Value* thread_index();
  llvm::Value* block_index();
  llvm::Value* split_index();
  void barrier();
  // The value of the thread in this warp whose index differs by the bits of `distance`.
  llvm::Value* exchange(llvm::Value* value, llvm::Value* distance);

  // Addresses are integers. These take and give values as they are stored.
  llvm::Value* load(DType dtype, llvm::Value* address);
  void store(llvm::Value* value, llvm::Value* address);
  Values load_vector(DType dtype, int64_t lanes, llvm::Value* address);
  void store_vector(const Values& values, llvm::Value* address);
  // For a scatter that combines.
  void update_atomically(Prim prim, DType dtype, llvm::Value* value, llvm::Value* address);

 private:
  llvm::Value* pointer(llvm::Value* address);
  llvm::Value* special_register(llvm::Intrinsic::ID id);
  llvm::Value* bits_of(llvm::Value* value);
  llvm::Value* from_bits(llvm::Value* bits, llvm::Type* type);

  llvm::Value* argument_;
};

}  // namespace kiln::cuda
