// What stands in for a function's static where the context's lock is not held.
#pragma once

#include <atomic>

namespace kiln {

// The result of `make`, which is a lambda, kept from its first use for the life of the process.
// Threads wait for a static that another is making, and a forked child would wait for ever. Here
// each that finds none makes its own, and all keep the first.
template <typename Make>
const auto& made_once(const Make& make) {
  using Value = decltype(make());
  static constinit std::atomic<const Value*> kept{nullptr};
  const Value* value = kept.load(std::memory_order_acquire);
  if (value != nullptr) return *value;
  const auto* made = new Value(make());
  if (kept.compare_exchange_strong(value, made)) return *made;
  delete made;
  return *value;
}

}  // namespace kiln
