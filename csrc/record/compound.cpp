#include "record/compound.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

namespace kiln {
namespace {

template <typename Impl>
Impl& impl_as(const at::Tensor& tensor) {
  return *static_cast<Impl*>(tensor.unsafeGetTensorImpl());
}

}  // namespace

at::Tensor map_parts(const at::Tensor& compound,
                     c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (compound.is_nested()) {
    const auto& nested = impl_as<at::native::NestedTensorImpl>(compound);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        change(nested.get_unsafe_storage_as_tensor()), nested.get_nested_sizes(),
        nested.get_nested_strides(), nested.get_storage_offsets());
  }
  if (compound.is_sparse()) {
    const auto& sparse = impl_as<at::SparseTensorImpl>(compound);
    const at::Tensor values = change(sparse.values());
    return at::_sparse_coo_tensor_with_dims_and_tensors(
        sparse.sparse_dim(), sparse.dense_dim(), compound.sizes(), change(sparse.indices()), values,
        values.options().layout(at::kSparse), sparse.coalesced());
  }
  const auto& compressed = impl_as<at::SparseCsrTensorImpl>(compound);
  const at::Tensor values = change(compressed.values());
  return at::_sparse_compressed_tensor_unsafe(
      change(compressed.compressed_indices()), change(compressed.plain_indices()), values,
      compound.sizes(), values.options().layout(compound.layout()));
}

void take_parts(const at::Tensor& compound, const at::Tensor& source) {
  // A nested tensor's one part never changes its size, so it has been written in place.
  if (compound.is_nested()) return;
  if (compound.is_sparse()) {
    auto& sparse = impl_as<at::SparseTensorImpl>(compound);
    const auto& from = impl_as<at::SparseTensorImpl>(source);
    sparse.raw_resize_(from.sparse_dim(), from.dense_dim(), source.sizes());
    sparse.set_indices_and_values_unsafe(from.indices(), from.values());
    sparse.set_coalesced(from.coalesced());
    return;
  }
  const auto& from = impl_as<at::SparseCsrTensorImpl>(source);
  impl_as<at::SparseCsrTensorImpl>(compound).set_member_tensors(
      from.compressed_indices(), from.plain_indices(), from.values(), source.sizes());
}

}  // namespace kiln
