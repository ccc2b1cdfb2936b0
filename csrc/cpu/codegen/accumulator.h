// The running state of one reduction, a vector of it in memory or in registers.
//
// Long sums must be as accurate as eager's cascade: floats are summed in double, and doubles carry
// their rounding error beside them.
#pragma once

#include "cpu/codegen/vector_builder.h"

namespace kiln::cpu {

class Accumulator {
 public:
  // `total` and `error` point to room for a vector of accumulator_dtype(instr) each.
  Accumulator(VectorBuilder& builder, const Instr& instr, llvm::Value* total, llvm::Value* error);

  void reset();
  // Lanes outside `mask`, if there is one, are ignored.
  void add(llvm::Value* value, llvm::Value* mask);
  void add_wide(llvm::Value* value, llvm::Value* mask);

  llvm::Value* lanes();
  llvm::Value* across_lanes();  // the same in every lane
  // From the wide dtype, which those two return, to the instruction's.
  llvm::Value* narrow(llvm::Value* value);

 private:
  llvm::Value* identity();
  llvm::Value* combine(llvm::Value* left, llvm::Value* right);
  llvm::Value* read(llvm::Value* pointer);
  void write(llvm::Value* pointer, llvm::Value* value);

  VectorBuilder& builder_;
  Prim prim_;
  DType dtype_;
  DType wide_;
  llvm::Value* total_;
  llvm::Value* error_;  // null unless the sum is compensated
};

}  // namespace kiln::cpu
