// The state of one running sum or product: its last vector of results, in memory or in registers.
#pragma once

#include "cpu/codegen/vector_builder.h"

namespace kiln::cpu {

class RunningValue {
 public:
  RunningValue(VectorBuilder& builder, const Instr& instr, llvm::Value* state)
      : builder_(builder), instr_(instr), state_(state) {}

  void reset();
  // Each returns the results for `value`. Its lanes continue from their own last results, or from
  // each other's, one at a time: another order would round and overflow differently.
  llvm::Value* step_each_lane(llvm::Value* value);
  llvm::Value* step_through_lanes(llvm::Value* value);

 private:
  llvm::Value* combine(llvm::Value* left, llvm::Value* right);
  llvm::Value* last_results();
  llvm::Value* keep(llvm::Value* results);

  VectorBuilder& builder_;
  const Instr& instr_;
  llvm::Value* state_;
};

}  // namespace kiln::cpu
