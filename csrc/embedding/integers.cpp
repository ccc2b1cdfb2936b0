#include "embedding/integers.h"

#include <ATen/core/Tensor.h>

#include "embedding/groups.h"

namespace kiln::embedding {

at::Tensor checked_integers(const at::Tensor& tensor, const char* name) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong,
                   "embeddings: ", name, " must be int32 or int64, not ", tensor.scalar_type());
  TORCH_CHECK_VALUE(tensor.dim() == 1, "embeddings: ", name,
                    " must have one dimension, but the shape is ", tensor.sizes());
  TORCH_CHECK_VALUE(tensor.numel() <= kMaxBatchSize, "embeddings: a batch has at most ",
                    kMaxBatchSize, " ", name, ", but there are ", tensor.numel());
  return tensor.resolve_neg().contiguous();
}

Integers as_integers(const at::Tensor& tensor) {
  const auto count = static_cast<size_t>(tensor.numel());
  if (tensor.scalar_type() == at::kInt) return std::span(tensor.const_data_ptr<int32_t>(), count);
  return std::span(tensor.const_data_ptr<int64_t>(), count);
}

}  // namespace kiln::embedding
