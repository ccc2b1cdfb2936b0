// The operators that are not recorded from their schema.
#pragma once

#include <torch/library.h>

namespace kiln {

// Allocation, views and other changes of metadata.
void register_storage_kernels(torch::Library& library);
// Copies, and reads by the host.
void register_copy_kernels(torch::Library& library);
// Operators that are better expressed through others.
void register_decompositions(torch::Library& library);

}  // namespace kiln
