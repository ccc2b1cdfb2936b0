#pragma once

#include <cstddef>

namespace kiln {

// Prefetches memory, which need not be mapped. This and its callers must be inlined, or GCC removes
// the call to a function that only prefetches.
[[gnu::always_inline]] inline void prefetch(const void* first, size_t bytes) {
  constexpr size_t kLineBytes = 64;
  for (size_t at = 0; at < bytes; at += kLineBytes)
    __builtin_prefetch(static_cast<const char*>(first) + at);
}

}  // namespace kiln
