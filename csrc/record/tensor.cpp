#include "record/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "runtime/native.h"
#include "support/made_once.h"

namespace kiln {
namespace {

void release_buffer(void* context) {
  BufferRef::reclaim(static_cast<Buffer*>(context))->mark_unreachable();
}

// PyTorch makes storages of no bytes without asking the allocator.
Buffer* empty_buffer() {
  return made_once([] { return c10::make_intrusive<Buffer>(0); }).get();
}

}  // namespace

c10::DataPtr allocate_buffer(size_t bytes) {
  Buffer* buffer = c10::make_intrusive<Buffer>(static_cast<int64_t>(bytes)).release();
  return {buffer->address(), buffer, release_buffer, kiln_device()};
}

at::Tensor new_tensor(const Shape& shape) {
  if (shape.dtype == DType::Undefined) return {};
  const size_t bytes =
      at::detail::computeStorageNbytes(shape.sizes, shape.strides, item_bytes(shape.dtype));
  return native_tensor(native_storage(allocate_buffer(bytes), static_cast<int64_t>(bytes)),
                       shape.view());
}

at::Tensor bytes_at(const void* address, size_t count) {
  const auto size = static_cast<int64_t>(count);
  const int64_t stride = 1;
  return native_tensor(native_storage({const_cast<void*>(address), kiln_device()}, size),
                       {.dtype = DType::Byte, .sizes = size, .strides = stride});
}

TensorView view_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::DataPtr& data = impl.storage().data_ptr();
  TensorView view{.buffer = data.cast_context<Buffer>(release_buffer),
                  .dtype = tensor.scalar_type(),
                  .sizes = impl.sizes(),
                  .strides = impl.strides(),
                  .is_conj = impl.is_conj(),
                  .is_neg = impl.is_neg()};
  // Pickling, storage slices and DLPack make storages of their own from a buffer's address.
  if (view.buffer == nullptr)
    std::tie(view.buffer, view.byte_offset) = Buffer::at_address(data.get());
  if (view.buffer == nullptr) view.buffer = empty_buffer();

  const int64_t item = item_bytes(view.dtype);
  TORCH_CHECK(view.byte_offset == 0 || view.byte_offset % item == 0, "kiln: a ", view.dtype,
              " tensor cannot start at byte ", view.byte_offset, " of a storage");
  view.byte_offset += impl.storage_offset() * item;
  const int64_t span = element_span(view.sizes, view.strides) * item;
  TORCH_CHECK(span == 0 || view.byte_offset + span <= view.buffer->bytes(),
              "kiln: a tensor of sizes ", view.sizes, " reaches past the ", view.buffer->bytes(),
              " bytes of its storage");
  return view;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr resized = allocate_buffer(bytes);
  if (const size_t count = std::min(bytes, storage.nbytes()); count > 0) {
    const NativeScope scope;
    bytes_at(resized.get(), count).copy_(bytes_at(storage.data(), count));
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

void resize_tensor(const at::Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  const size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

}  // namespace kiln
