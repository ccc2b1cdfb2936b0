// Shares work among PyTorch's threads, and gives each of them memory of its own.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace kiln::cpu {

int64_t thread_count();
// How many threads are worth waking for work on this many elements.
int64_t threads_for(int64_t elements);

// Calls body(begin, end) once on each thread, for equal parts of [0, count). Rethrows the first
// exception.
void for_ranges(int64_t count, bool in_parallel, c10::function_ref<void(int64_t, int64_t)> body);

// Calls body(task) for each of [0, count). Each thread starts on a run of neighbouring tasks and
// then steals from the other runs, so a thread that shares its core does not hold up the rest. Each
// calls `when_idle` once no task is left.
void for_tasks(int64_t count, bool in_parallel, c10::function_ref<void(int64_t)> body,
               c10::function_ref<void()> when_idle = {});
// The same on at most `threads` threads.
void for_tasks_on_threads(int64_t count, int64_t threads, c10::function_ref<void(int64_t)> body,
                          c10::function_ref<void()> when_idle = {});

// Memory for one task. A thread has one at a time.
class Scratch {
 public:
  struct alignas(64) CacheLine {
    std::array<std::byte, 64> bytes;
  };
  using Memory = std::unique_ptr<CacheLine[]>;  // NOLINT(modernize-avoid-c-arrays)

  // After reserve(), tasks of this thread and its parallel loops get this much without allocating.
  static constexpr int64_t kReservedBytes = int64_t{8} << 20;
  static void reserve();

  explicit Scratch(int64_t bytes);

  std::byte* data() const { return data_; }

 private:
  Memory own_;
  std::byte* data_;
};

// Scratch memory as arrays of these numbers of floats, each aligned to a cache line.
template <size_t kCount>
class ScratchArrays {
 public:
  explicit ScratchArrays(const std::array<int64_t, kCount>& floats) : memory_(place(floats)) {}

  std::array<float*, kCount> arrays() const {
    std::array<float*, kCount> arrays{};
    for (size_t at = 0; at < kCount; ++at)
      arrays[at] = reinterpret_cast<float*>(memory_.data() + offsets_[at]);
    return arrays;
  }

 private:
  int64_t place(const std::array<int64_t, kCount>& floats) {
    int64_t bytes = 0;
    for (size_t at = 0; at < kCount; ++at) {
      offsets_[at] = bytes;
      bytes += (floats[at] + 15) / 16 * 64;
    }
    return bytes;
  }

  std::array<int64_t, kCount> offsets_{};
  Scratch memory_;
};

}  // namespace kiln::cpu
