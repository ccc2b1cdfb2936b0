// Packs and pads batches of sequences. ATen copies a slice for each length, so each batch would be
// a new graph. Here each way is one gather of rows, and the lengths are data.
#pragma once

#include <ATen/core/TensorBody.h>
#include <torch/library.h>

#include <vector>

namespace kiln {

void register_packed_sequences(torch::Library& library);

// Empty unless they are positive, never grow, and add up to the rows of `data`.
std::vector<int64_t> valid_batch_sizes(const at::Tensor& batch_sizes, const at::Tensor& data);

// Inside a transform of torch.func, which takes no autograd function that is written in C++.
inline bool is_transforming() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

}  // namespace kiln
