#include "support/torch_versions.h"

#include <ATen/core/dispatch/Dispatcher.h>
#if KILN_TORCH_AT_LEAST(15)
#include <c10/core/impl/FakeTensorModeTLS.h>
#endif

namespace kiln::torch_versions {
namespace {

// The dispatcher has no public way to replace a fallback. An explicit instantiation may name
// private members, so this gives access to the two that are needed, with their types checked.
std::optional<c10::KernelFunction> take_fallback(c10::Dispatcher& dispatcher, c10::DispatchKey key);

template <auto kFallbacks, auto kDeregister>
struct DispatcherAccess {
  friend std::optional<c10::KernelFunction> take_fallback(c10::Dispatcher& dispatcher,
                                                          c10::DispatchKey key) {
    if (!dispatcher.hasBackendFallbackForDispatchKey(key)) return std::nullopt;
    c10::KernelFunction kernel =
        (dispatcher.*kFallbacks)[c10::getDispatchTableIndexForDispatchKey(key)].kernel;
    (dispatcher.*kDeregister)(key);
    return kernel;
  }
};

template struct DispatcherAccess<&c10::Dispatcher::backendFallbackKernels_,
                                 &c10::Dispatcher::deregisterFallback_>;

}  // namespace

std::optional<c10::KernelFunction> take_fake_fallback() {
  return take_fallback(c10::Dispatcher::singleton(), c10::DispatchKey::Fake);
}

bool is_in_fake_mode() {
#if KILN_TORCH_AT_LEAST(15)
  return c10::impl::FakeTensorModeTLS::get_state() != nullptr;
#else
  return false;
#endif
}

}  // namespace kiln::torch_versions
