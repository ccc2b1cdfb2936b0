// The device records the CPU's attention operators. These run them on CUDA's.
#pragma once

#include <ATen/core/stack.h>

namespace kiln::cuda {

// Both replace the arguments of _scaled_dot_product_flash_attention_for_cpu, or of its gradient,
// with its results.
void attend(torch::jit::Stack& stack);
void attend_backward(torch::jit::Stack& stack);

}  // namespace kiln::cuda
