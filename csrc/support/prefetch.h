#pragma once

#include <cstddef>

namespace kiln {

// Starts fetching memory, which need not exist. Unless this and its callers are inlined, GCC takes
// a function that only prefetches to do nothing.
[[gnu::always_inline]] inline void prefetch(const void* first, size_t bytes) {
  constexpr size_t kLineBytes = 64;
  for (size_t at = 0; at < bytes; at += kLineBytes)
    __builtin_prefetch(static_cast<const char*>(first) + at);
}

}  // namespace kiln
