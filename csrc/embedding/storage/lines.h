// Copies rows at random addresses with as few stalls on cache misses as possible.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace kiln::embedding {

constexpr int64_t kCacheLine = 64;

// Rows are at random addresses, so only prefetching hides the memory latency. The second-level
// cache can wait for many more lines at once than the first.
constexpr int kFirstLevel = 3;
constexpr int kSecondLevel = 1;

template <int kLevel = kSecondLevel>
void request_line(const void* address) {
  __builtin_prefetch(address, 0, kLevel);
  // GCC removes the calls of a function that does nothing but prefetch.
  asm volatile("");
}

// The hardware prefetcher takes over in long rows.
template <int kLevel = kSecondLevel>
void request_lines(const void* start, int64_t bytes) {
  const auto* first = static_cast<const std::byte*>(start);
  bytes = std::min(bytes, 16 * kCacheLine);
  for (int64_t at = 0; at < bytes; at += kCacheLine) request_line<kLevel>(first + at);
  request_line<kLevel>(first + bytes - 1);
}

// The lines that stream() has to read.
inline void request_ends(const std::byte* start, int64_t bytes) {
  request_line(start);
  request_line(start + bytes - 1);
}

// A copy with non-temporal stores, which write whole lines without reading them first. Other
// threads see it after finish_streams().
inline void stream(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t at = 0;
#ifdef __x86_64__
  at = std::min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kCacheLine));
  std::memcpy(to, from, at);
  for (const int64_t end = at + (bytes - at) / kCacheLine * kCacheLine; at < end; at += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
#endif
  std::memcpy(to + at, from + at, bytes - at);
}

inline void finish_streams() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace kiln::embedding
