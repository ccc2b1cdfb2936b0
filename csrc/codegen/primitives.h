// Vector IR for the primitives that only compute: they touch no memory and reduce nothing.
#pragma once

#include <array>

#include "codegen/builder.h"

namespace kiln::codegen {

using Operands = std::array<llvm::Value*, 3>;

// `operand_dtype` is that of the first operand.
llvm::Value* emit_primitive(Builder& builder, const Instr& instr, DType operand_dtype,
                            const Operands& operands);

llvm::Value* emit_cast(Builder& builder, llvm::Value* value, DType from, DType to);

// What a reduction starts from, in a signed or floating-point dtype.
llvm::Value* emit_identity(Builder& builder, Prim reduction, DType dtype);
// One step of a reduction, or of a scatter that combines.
llvm::Value* emit_combination(Builder& builder, Prim prim, DType dtype, llvm::Value* left,
                              llvm::Value* right);

}  // namespace kiln::codegen
