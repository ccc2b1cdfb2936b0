#include "support/torch_versions.h"

#include <ATen/core/dispatch/Dispatcher.h>
#if KILN_TORCH_AT_LEAST(15)
#include <c10/core/impl/FakeTensorModeTLS.h>
#endif

namespace kiln::torch_versions {
namespace {

// The dispatcher has no public way to replace a fallback. An explicit instantiation may name
// private members, so this one defines accessors for the two that are needed.
c10::KernelFunction fallback_of(const c10::Dispatcher& dispatcher, c10::DispatchKey key);
void remove_fallback(c10::Dispatcher& dispatcher, c10::DispatchKey key);

template <auto kFallbacks, auto kDeregister>
struct DispatcherAccess {
  friend c10::KernelFunction fallback_of(const c10::Dispatcher& dispatcher, c10::DispatchKey key) {
    return (dispatcher.*kFallbacks)[c10::getDispatchTableIndexForDispatchKey(key)].kernel;
  }
  friend void remove_fallback(c10::Dispatcher& dispatcher, c10::DispatchKey key) {
    (dispatcher.*kDeregister)(key);
  }
};

template struct DispatcherAccess<&c10::Dispatcher::backendFallbackKernels_,
                                 &c10::Dispatcher::deregisterFallback_>;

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

}  // namespace kiln::torch_versions
