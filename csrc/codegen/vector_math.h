// Elementary functions as inline vector IR.
//
// Arguments are <N x float> or <N x double>, with N a power of two up to 32. The builder must be
// at the end of an unterminated block, and may be left at the end of a new one.
//
// Results are within 4 ulp of the true value, with NaN, infinities, signed zeros and denormals as
// libm gives them. A lane's result depends neither on N nor on the other lanes.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "codegen/features.h"

namespace kiln::codegen {

// These are free of branches.
llvm::Value* emit_exp(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_expm1(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_log(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_log1p(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_tanh(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_erf(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_pow(llvm::IRBuilder<>& builder, Features features, llvm::Value* x,
                      llvm::Value* y);

// Also free of branches. Its error is that of a result near 1, so far below 0 it has few digits.
llvm::Value* emit_normal_cdf(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);

// These branch to a slow path when a lane's magnitude is above 2^20.
llvm::Value* emit_sin(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);
llvm::Value* emit_cos(llvm::IRBuilder<>& builder, Features features, llvm::Value* x);

// Exact. It takes a slow path when a lane's quotient is too large to have a fraction, and always
// without FMA.
llvm::Value* emit_fmod(llvm::IRBuilder<>& builder, Features features, llvm::Value* x,
                       llvm::Value* y);

}  // namespace kiln::codegen
