// The operators that are not recorded from their schema.
#pragma once

#include <torch/library.h>

#include <string_view>
#include <vector>

namespace kiln {

// Never destroyed, which would remove its kernels.
torch::Library& new_library(const char* name_space, c10::DispatchKey key);

std::vector<c10::OperatorHandle> operators_in(std::string_view name_space);

inline std::string_view without_namespace(std::string_view name) {
  return name.substr(name.find("::") + 2);
}

// Allocation, views and other changes of metadata.
void register_storage_kernels(torch::Library& library);
// Copies, and reads by the host.
void register_copy_kernels(torch::Library& library);
// Operators that are better expressed through others.
void register_decompositions(torch::Library& library);
void register_quantized_matmuls();
void register_recurrent_layers(torch::Library& library);
void define_decoding_operators();

}  // namespace kiln
