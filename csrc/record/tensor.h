// Kiln tensors are ordinary tensors whose storage names a buffer.
#pragma once

#include <ATen/core/TensorBody.h>

#include "graph/trace.h"
#include "operators/shape.h"
#include "support/torch_versions.h"

namespace kiln {

inline constexpr c10::DeviceType kKiln = c10::DeviceType::PrivateUse1;
inline c10::Device kiln_device() { return {kKiln, 0}; }
inline bool is_kiln(const at::Tensor& tensor) { return tensor.device().type() == kKiln; }

// A tracer's tensor, which has no memory.
inline bool is_placeholder(const at::Tensor& tensor) {
  return tensor.has_storage() &&
         torch_versions::throws_on_access(*tensor.storage().unsafeGetStorageImpl());
}

// A new buffer, which has no memory yet.
c10::DataPtr allocate_buffer(size_t bytes);
at::Tensor new_tensor(const Shape& shape);
// A 1-d tensor over the bytes at a buffer's address. It does not keep the buffer alive.
at::Tensor bytes_at(const void* address, size_t count);

// The view borrows from the tensor. Raises if the tensor reaches past its storage.
TensorView view_of(const at::Tensor& tensor);

// Moves the storage to a buffer of another size, with the contents that fit.
void resize_storage(const c10::Storage& storage, size_t bytes);
// Sets the sizes and strides, and grows the storage if they need it.
void resize_tensor(const at::Tensor& tensor, IntArrayRef sizes, IntArrayRef strides);

}  // namespace kiln
