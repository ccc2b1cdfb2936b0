// Host memory that is kept for reuse: the first touch of a fresh page costs more than a kernel.
#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "compiler/target.h"

namespace kiln::cpu {

class MemoryPool {
 public:
  // Never destroyed, since blocks come back until the process ends.
  static MemoryPool& instance();

  c10::DataPtr allocate(int64_t bytes);
  c10::DataPtr adopt(c10::DataPtr memory, int64_t bytes);
  // For a cache. It counts as reserved and not as allocated, and is unmapped when it is freed.
  c10::DataPtr set_aside(int64_t bytes);
  c10::DataPtr arena(int64_t bytes);
  void release_unused();
  MemoryUse use();
  void reset_peak();

 private:
  struct Cached {
    std::byte* block;
    int64_t age;
  };

  MemoryPool();
  static void give_back(void* block);
  int64_t used() const { return allocated_bytes_ + adopted_bytes_ + used_arena_bytes_; }
  int64_t reserved() const {
    return allocated_bytes_ + adopted_bytes_ + arena_bytes_ + cached_bytes_ + aside_bytes_;
  }
  void note_peaks();
  std::byte* take_cached(int64_t bytes);
  void trim_cache(int64_t limit);
  std::byte* map_or_throw(int64_t bytes);
  void release_last_arena();

  std::mutex mutex_;
  std::map<int64_t, std::deque<Cached>> cache_;  // by size, oldest first
  std::span<std::byte> unused_pages_;            // of the last mapping
  int64_t clock_ = 0;
  int64_t cached_bytes_ = 0;
  int64_t allocated_bytes_ = 0;
  int64_t peak_bytes_ = 0;  // of allocated_bytes_; it bounds the cache
  int64_t adopted_bytes_ = 0;
  int64_t aside_bytes_ = 0;
  int64_t used_arena_bytes_ = 0;
  int64_t peak_use_ = 0;
  int64_t peak_reserved_ = 0;
  std::vector<std::span<std::byte>> free_arenas_;  // at most one for each job that ran at once
  int64_t arena_bytes_ = 0;                        // free or not
};

}  // namespace kiln::cpu
