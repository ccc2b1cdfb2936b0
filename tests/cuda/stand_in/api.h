// What the driver's and the runtime's entry points share.
#pragma once

#include <cstdio>

#include "streams.h"

namespace stand_in {

inline constexpr int kCapabilityMajor = 9;
inline constexpr int kVersion = 13020;

// The driver and the runtime number their errors alike.
template <typename Result>
Result guarded(const auto& body) {
  constexpr int kInvalidValue = 1;
  constexpr int kLaunchFailed = 719;
  const auto held = lock();
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "the emulated GPU refuses a call: %s\n", error.what());
    return static_cast<Result>(kInvalidValue);
  }
  return static_cast<Result>(has_faulted() ? kLaunchFailed : 0);
}

// The host's memory is read or written only when the stream gets there.
void enqueue_copy(void* to, const void* from, size_t bytes, void* stream);
void launch_graph(void* executable, void* stream);

}  // namespace stand_in
