// A replacement for function-local statics in code that does not hold the context's lock.
#pragma once

#include <atomic>

namespace kiln {

// Returns the result of the lambda `make`, cached for the life of the process. A static makes
// threads wait for its initialization, which can deadlock a forked child. Here racing threads each
// make a value, and all use the first that was published.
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
