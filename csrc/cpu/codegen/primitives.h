// Vector IR for the primitives that only compute: they touch no memory and reduce nothing.
#pragma once

#include <array>

#include "cpu/codegen/vector_builder.h"

namespace kiln::cpu {

using Operands = std::array<llvm::Value*, 3>;

// `operand_dtype` is that of the first operand.
llvm::Value* emit_primitive(VectorBuilder& builder, const Instr& instr, DType operand_dtype,
                            const Operands& operands);

llvm::Value* emit_cast(VectorBuilder& builder, llvm::Value* value, DType from, DType to);

}  // namespace kiln::cpu
