#include "cpu/threads.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <span>
#include <utility>
#include <vector>

#include "graph/layout.h"

namespace kiln::cpu {
namespace {

// Threads take tiny tasks several at a time, or they would queue for the counter.
constexpr int64_t kMaxTurnsOfThread = 32;

// A block for each thread that works for this one. The first is its own.
thread_local std::vector<Scratch::Memory> team_scratch;
// The block that this thread uses, or null.
thread_local std::byte* current_scratch = nullptr;

std::byte* bytes_in(const Scratch::Memory& memory) {
  return reinterpret_cast<std::byte*>(memory.get());
}

// Its pages cost nothing until they are touched.
Scratch::Memory untouched_memory(int64_t bytes) {
  using Lines = Scratch::Memory::element_type[];  // NOLINT(modernize-avoid-c-arrays)
  return std::make_unique_for_overwrite<Lines>(divide_up(bytes, sizeof(Scratch::CacheLine)));
}

}  // namespace

int64_t thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

void for_ranges(int64_t count, bool in_parallel, c10::function_ref<void(int64_t, int64_t)> body) {
  if (!in_parallel) {
    body(0, count);
    return;
  }
  // PyTorch's C function would reduce an exception to an error code.
  std::atomic_flag has_failed;
  std::exception_ptr error;
  const std::span<const Scratch::Memory> blocks = team_scratch;
  auto guarded = [&](int64_t begin, int64_t end) {
    uint32_t thread = 0;
    torch_get_thread_idx(&thread);
    std::byte* const outer =
        std::exchange(current_scratch, thread < blocks.size() ? bytes_in(blocks[thread]) : nullptr);
    try {
      body(begin, end);
    } catch (...) {
      if (!has_failed.test_and_set()) error = std::current_exception();
    }
    current_scratch = outer;
  };
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(guarded)*>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, 1, call, &guarded) == AOTI_TORCH_SUCCESS,
              "kiln: PyTorch could not start a parallel loop");
  if (error) std::rethrow_exception(error);
}

void for_tasks(int64_t count, bool in_parallel, c10::function_ref<void(int64_t)> body) {
  const int64_t threads = in_parallel ? std::min(count, thread_count()) : 1;
  const int64_t step = divide_up(count, threads * kMaxTurnsOfThread);
  // The first task is the same on every run, so a small product finds its weights in that cache.
  std::atomic<int64_t> next{threads * step};
  for_ranges(threads, threads > 1, [&](int64_t thread, int64_t end) {
    for (; thread < end; ++thread) {
      for (int64_t first = thread * step; first < count;
           first = next.fetch_add(step, std::memory_order_relaxed)) {
        for (int64_t task = first; task < std::min(first + step, count); ++task) body(task);
      }
    }
  });
}

void Scratch::reserve() {
  while (std::ssize(team_scratch) < thread_count())
    team_scratch.push_back(untouched_memory(kReservedBytes));
  current_scratch = bytes_in(team_scratch.front());
}

Scratch::Scratch(int64_t bytes) : data_(current_scratch) {
  if (data_ != nullptr && bytes <= kReservedBytes) return;
  own_ = untouched_memory(bytes);
  data_ = bytes_in(own_);
}

}  // namespace kiln::cpu
