// CUDA's kernels assert on a bad index, which ends the context and loses every tensor in it.
#pragma once

#include <ATen/core/function_schema.h>

namespace kiln::cuda {

// Whether the call takes indices, and one of them may be out of range. It then has to wait for
// them.
bool has_suspect_index(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> args);

// Such as "scatter" for aten::scatter_.value.
std::string_view family_of(const c10::FunctionSchema& schema);

}  // namespace kiln::cuda
