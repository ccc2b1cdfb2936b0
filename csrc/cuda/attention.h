// The device records the CPU's attention operators. These run them on CUDA's.
#pragma once

#include <ATen/core/stack.h>

namespace c10 {
class OperatorHandle;
}

namespace kiln::cuda {

// Both replace the arguments of _scaled_dot_product_flash_attention_for_cpu, or of its gradient,
// with its results.
void attend(const c10::OperatorHandle& op, torch::jit::Stack& stack);
void attend_backward(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace kiln::cuda
