// An IR builder for vectors of one length: their types, variables, branches and loops.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>
#include <llvm/IR/IRBuilder.h>

#include "codegen/features.h"
#include "compiler/ir.h"

namespace kiln::codegen {

class Builder : public llvm::IRBuilder<> {
 public:
  Builder(llvm::Function& function, Features features);

  Features features() const { return features_; }
  // Bool is i1, and bfloat16 and float16 are i16.
  llvm::FixedVectorType* type_of(DType dtype);
  // In memory, Bool is i8.
  llvm::FixedVectorType* stored_type(DType dtype);
  llvm::Value* splat(llvm::Value* scalar) { return CreateVectorSplat(features_.lanes, scalar); }
  llvm::Value* first_lane(llvm::Value* vector) { return CreateExtractElement(vector, uint64_t{0}); }

  // A stack variable. Those that are only loaded and stored whole end up in registers.
  llvm::AllocaInst* variable(llvm::Type* type);
  void promote_variables();

  void when(llvm::Value* condition, llvm::function_ref<void()> body);
  // The value of the branch that runs, if they have one.
  llvm::Value* either(llvm::Value* condition, llvm::function_ref<llvm::Value*()> if_true,
                      llvm::function_ref<llvm::Value*()> if_false);
  void loop(llvm::Value* first, llvm::Value* end, llvm::Value* step,
            llvm::function_ref<void(llvm::Value*)> body);
  void loop(llvm::Value* end, llvm::function_ref<void(llvm::Value*)> body, int64_t step = 1) {
    loop(getInt64(0), end, getInt64(step), body);
  }

 private:
  llvm::Function& function_;
  Features features_;
};

}  // namespace kiln::codegen
