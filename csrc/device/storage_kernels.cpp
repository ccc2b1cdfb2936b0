#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "device/kernels.h"
#include "record/tensor.h"
#include "runtime/native.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void check_options(optional<at::Layout> layout, optional<at::Device> device,
                   optional<bool> pinned) {
  TORCH_CHECK(!device || device->index() <= 0, "kiln: there is one device, kiln:0, and no ",
              *device);
  TORCH_CHECK(layout.value_or(at::kStrided) == at::kStrided,
              "kiln: the device has only strided tensors");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

Tensor empty(IntArrayRef sizes, optional<DType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pinned,
             optional<at::MemoryFormat> format) {
  check_options(layout, device, pinned);
  return at::detail::empty_generic(sizes, c10::GetAllocator(kKiln), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<DType> dtype,
                     optional<at::Layout> layout, optional<at::Device> device,
                     optional<bool> pinned) {
  check_options(layout, device, pinned);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kKiln), kKeys,
                                           c10::dtype_or_default(dtype));
}

// Autograd's zero tensor, whose product with NaN or an infinity is zero. The CPU's has no memory.
// This one holds zeros too, so no kernel has to know of it.
Tensor zero_tensor(IntArrayRef sizes, optional<DType> dtype, optional<at::Layout> layout,
                   optional<at::Device> device, optional<bool> pinned) {
  const Tensor zeros = empty(sizes, dtype, layout, device, pinned, std::nullopt).zero_();
  return native_tensor(zeros.storage(), view_of(zeros), /*is_zero=*/true);
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  const bool keeps_strides = self.sizes() == sizes;
  resize_tensor(self, sizes, keeps_strides ? Dims(self.strides()) : row_major_strides(sizes));
  if (format) {
    TORCH_CHECK(*format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    resize_tensor(self, sizes, Dims(self.strides()));
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema asks for it
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  at::detail::check_size_nonnegative(sizes);
  const Dims chosen = strides.empty() ? row_major_strides(sizes) : Dims(strides);
  torch_versions::check_strides(sizes, chosen, offset);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  resize_tensor(self, sizes, chosen);
  return self;
}

Tensor& set_whole_storage(Tensor& self, at::Storage storage) {
  const auto size = static_cast<int64_t>(storage.nbytes() / self.itemsize());
  return set_storage(self, std::move(storage), 0, size, {});
}

Tensor& set_tensor(Tensor& self, const Tensor& source) {
  if (self.is_same(source)) return self;
  return set_storage(self, source.storage(), source.storage_offset(), source.sizes(),
                     source.strides());
}

Tensor& set_empty(Tensor& self) { return set_whole_storage(self, self.new_empty({0}).storage()); }

// Lets Module.to() move a parameter's data in place, which keeps tied weights tied.
bool can_swap_data(const Tensor& self, const Tensor& from) {
  const auto is_dense = [](const Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return self.key_set() == from.key_set() || (is_dense(self) && is_dense(from));
}

}  // namespace

void register_storage_kernels(torch::Library& library) {
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage", TORCH_FN(set_whole_storage));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("set_.source_Tensor", TORCH_FN(set_tensor));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));

  // ATen's own touch only metadata.
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
}

}  // namespace kiln
