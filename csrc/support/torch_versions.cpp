#include "support/torch_versions.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#if KILN_TORCH_AT_LEAST(15)
#include <c10/core/impl/FakeTensorModeTLS.h>
#endif

#include <algorithm>

namespace kiln::torch_versions {
namespace {

// No release can replace a fallback through its public interface, and the other two members have
// getters only from 2.14 on. An explicit instantiation may name private members, so the one below
// defines these accessors.
c10::KernelFunction fallback_of(const c10::Dispatcher& dispatcher, c10::DispatchKey key);
void remove_fallback(c10::Dispatcher& dispatcher, c10::DispatchKey key);
const c10::impl::OperatorEntry& table_of(const c10::OperatorHandle& op);
bool access_flag_of(const c10::StorageImpl& storage);

template <auto kFallbacks, auto kDeregister, auto kDefinition, auto kAccessFlag>
struct PrivateAccess {
  friend c10::KernelFunction fallback_of(const c10::Dispatcher& dispatcher, c10::DispatchKey key) {
    return (dispatcher.*kFallbacks)[c10::getDispatchTableIndexForDispatchKey(key)].kernel;
  }
  friend void remove_fallback(c10::Dispatcher& dispatcher, c10::DispatchKey key) {
    (dispatcher.*kDeregister)(key);
  }
  friend const c10::impl::OperatorEntry& table_of(const c10::OperatorHandle& op) {
    return (op.*kDefinition)->op;
  }
  friend bool access_flag_of(const c10::StorageImpl& storage) { return storage.*kAccessFlag; }
};

template struct PrivateAccess<
    &c10::Dispatcher::backendFallbackKernels_, &c10::Dispatcher::deregisterFallback_,
    &c10::OperatorHandle::operatorDef_, &c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

std::optional<c10::KernelFunction> take_fake_fallback() {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::Fake;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  if (!dispatcher.hasBackendFallbackForDispatchKey(kKey)) return std::nullopt;
  c10::KernelFunction kernel = fallback_of(dispatcher, kKey);
  remove_fallback(dispatcher, kKey);
  return kernel;
}

bool is_in_fake_mode() {
#if KILN_TORCH_AT_LEAST(15)
  return c10::impl::FakeTensorModeTLS::get_state() != nullptr;
#else
  return false;
#endif
}

bool is_subclass_like(const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard without_tracer(c10::DispatchKey::Fake);
  return is_in_fake_mode() || at::isTensorSubclassLike(tensor);
}

const c10::KernelFunction& kernel_for(const c10::OperatorHandle& op, c10::DispatchKey key) {
  return table_of(op).lookup(c10::DispatchKeySet(key));
}

bool throws_on_access(const c10::StorageImpl& storage) { return access_flag_of(storage); }

void check_strides(c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
#if KILN_TORCH_AT_LEAST(12)
  at::native::checkAsStridedArgs(sizes, strides, offset);
#else
  TORCH_CHECK(sizes.size() == strides.size() && offset >= 0 &&
                  std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "kiln: the strides ", strides, " and the offset ", offset,
              " must not be negative, and must fit the sizes ", sizes);
#endif
}

}  // namespace kiln::torch_versions
