// Between kiln tensors and tensors of other devices.
#pragma once

#include "record/tensor.h"
#include "runtime/cause.h"

namespace kiln {

// The tensor's present contents on the target's native device, without a copy. Pending writes to it
// cut the trace. The result keeps the memory alive.
at::Tensor borrow(const at::Tensor& tensor, Use use, const Cause& cause);

// A kiln tensor with a native tensor's contents; it takes the memory if nothing else refers to it.
at::Tensor adopt(const at::Tensor& native);

// Copies `source` now into a kiln tensor that has never been used. False if it has been.
bool upload_into_unused(const at::Tensor& destination, const at::Tensor& source);

// A new kiln tensor with the contents that `source` has now.
at::Tensor upload(const at::Tensor& source);

}  // namespace kiln
