// One reduction's running values, and how a group of threads combines them.
#pragma once

#include "cuda/thread_builder.h"

namespace kiln::cuda {

// A thread's place in the launch.
struct Member {
  llvm::Value* slot;
  llvm::Value* number;  // in its group
  llvm::Value* group_size;
};

class GroupReduction {
 public:
  // It starts from the identity. `index` is its number among the kernel's reductions.
  GroupReduction(ThreadBuilder& builder, const Instr& instr, int64_t lanes, int64_t index);

  // With one running lane, all that `masks` admits go into that. A null mask admits its lane.
  void add(const Values& values, const Values& masks);
  // Leaves the group's total in each member. Every thread of the block must get here.
  void combine_group();
  void write_partials(const Member& member);
  void add_partials(const Member& member);
  Values results();

 private:
  llvm::Value* read(size_t lane);
  llvm::Value* combine(llvm::Value* left, llvm::Value* right);
  void accumulate(size_t lane, llvm::Value* value);
  llvm::Value* partial_address(const Member& member, llvm::Value* split, size_t lane);
  void combine_warps(llvm::Value* step, llvm::Value* end);

  ThreadBuilder& builder_;
  Instr instr_;
  DType wide_;
  int64_t index_;
  Values totals_;  // variables
};

}  // namespace kiln::cuda
