#include "cpu/threads.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>

#include "graph/layout.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kMaxKeptScratch = int64_t{8} << 20;
// Threads take tiny tasks several at a time, or they would queue for the counter.
constexpr int64_t kMaxTurnsOfThread = 32;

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
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(body)*>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, 1, call, &body) == AOTI_TORCH_SUCCESS,
              "kiln: a kernel's thread ran out of memory");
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

Scratch::Scratch(int64_t bytes) {
  thread_local std::vector<CacheLine> kept;
  std::vector<CacheLine>& lines = bytes <= kMaxKeptScratch ? kept : own_;
  lines.resize(std::max<size_t>(lines.size(), divide_up(bytes, sizeof(CacheLine))));
  data_ = reinterpret_cast<std::byte*>(lines.data());
}

}  // namespace kiln::cpu
