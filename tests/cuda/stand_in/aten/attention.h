// CUDA's attention operators have no CPU kernels. These compute them plainly, and refuse what
// PyTorch's source says that the real ones refuse or misread.
#pragma once

#include <ATen/core/stack.h>

namespace stand_in {

// False for any other operator.
bool run_attention(const std::string& name, torch::jit::Stack& stack);

}  // namespace stand_in
