// Conversions between <N x float> and the <N x i16> bits of float16 or bfloat16, as inline IR.
// Narrowing rounds to nearest even. Denormals are kept, and NaN stays NaN.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "codegen/features.h"

namespace kiln::codegen {

llvm::Value* emit_half_to_float(llvm::IRBuilder<>& builder, Features features, llvm::Value* bits);
llvm::Value* emit_bfloat_to_float(llvm::IRBuilder<>& builder, Features features, llvm::Value* bits);
llvm::Value* emit_float_to_half(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_float_to_bfloat(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);

}  // namespace kiln::codegen
