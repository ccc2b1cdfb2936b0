#include "runtime/native.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <utility>

namespace kiln {
namespace {

constexpr c10::DispatchKeySet kExcludedKeys =
    c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView;

}  // namespace

NativeScope::NativeScope()
    : autograd_(c10::AutogradState::get_tls_state()),
      keys_(c10::default_included_set, kExcludedKeys) {
  c10::AutogradState::set_tls_state({false, false, false, false});
}

c10::Storage native_storage(c10::DataPtr data, int64_t bytes) {
  c10::Allocator* allocator = c10::GetAllocator(data.device().type());
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(data), allocator,
          /*resizable=*/true};
}

at::Tensor native_tensor(c10::Storage storage, const TensorView& view, bool is_zero) {
  c10::DispatchKeySet keys(c10::computeDispatchKey(view.dtype, c10::kStrided, storage.device()));
  if (is_zero) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                         c10::scalarTypeToTypeMeta(view.dtype));
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(view.sizes, view.strides, view.byte_offset / item_bytes(view.dtype));
  if (view.is_conj) impl._set_conj(true);
  if (view.is_neg) impl._set_neg(true);
  return tensor;
}

at::Generator native_generator(Target& target, int64_t stream) {
  Accelerator* accelerator = target.accelerator();
  return accelerator != nullptr ? accelerator->make_generator(stream)
                                : at::detail::createCPUGenerator(stream);
}

void call_native(Target& target, const c10::OperatorHandle& op, std::vector<c10::IValue>& stack) {
  if (Accelerator* accelerator = target.accelerator()) {
    accelerator->call(op, stack);
  } else {
    op.callBoxed(stack);
  }
}

bool is_view_of(const at::Tensor& tensor, const void* start, const TensorView& view) {
  return tensor.storage().data() == start && tensor.scalar_type() == view.dtype &&
         tensor.storage_offset() * item_bytes(view.dtype) == view.byte_offset &&
         tensor.sizes() == view.sizes && same_strides(view.sizes, tensor.strides(), view.strides) &&
         tensor.is_conj() == view.is_conj && tensor.is_neg() == view.is_neg;
}

c10::DataPtr take_memory(const at::Tensor& result, const TensorView& view, int64_t bytes) {
  c10::StorageImpl& storage = *result.storage().unsafeGetStorageImpl();
  // Memory that PyTorch did not allocate itself may be shared in ways that no count shows.
  const bool is_owned = storage.allocator() != nullptr && storage.data() != nullptr &&
                        storage.data_ptr().get_context() == storage.data();
  if (!is_owned || result.use_count() != 1 || result.storage().use_count() != 1 ||
      std::cmp_less(storage.nbytes(), bytes) || !is_view_of(result, storage.data(), view)) {
    return {};
  }
  return storage.set_data_ptr({});
}

}  // namespace kiln
