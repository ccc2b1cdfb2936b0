// Gathers and scatters: loads and stores whose offset is an operand.
#pragma once

#include "cpu/codegen/vector_builder.h"

namespace kiln::cpu {

struct MovedLine {
  Line line;
  llvm::Value* elements;  // how far each lane is moved
  bool is_uniform;        // the operands that move it are the same in every lane
};

// `is_wanted` is the second operand of a Gather, or null.
llvm::Value* emit_gather(VectorBuilder& builder, MovedLine moved, const Position& at,
                         llvm::Value* is_wanted);
void emit_scatter(VectorBuilder& builder, Prim prim, const MovedLine& moved, const Position& at,
                  llvm::Value* value);

}  // namespace kiln::cpu
