#include "cpu/threads.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <span>
#include <utility>
#include <vector>

#include "cpu/census.h"
#include "graph/layout.h"

namespace kiln::cpu {
namespace {

// Threads take tiny tasks several at a time, or they would queue for the counter.
constexpr int64_t kMaxClaimsPerThread = 32;
// More threads than this share their runs of tasks.
constexpr int64_t kMaxRuns = 64;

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

class TaskRuns {
 public:
  // NOLINTNEXTLINE(*-member-init): most cursors are not used
  TaskRuns(int64_t count, int64_t threads)
      : count_(count),
        runs_(std::min({count, threads, kMaxRuns})),
        step_(divide_up(count, threads * kMaxClaimsPerThread)) {
    for (int64_t run = 0; run < runs_; ++run) cursors_[run].next = start_of(run);
  }

  void work(int64_t thread, c10::function_ref<void(int64_t)> body) {
    // With no more tasks than threads there is nothing to take, and a small matmul finds its
    // weights in the same cache on every run.
    if (count_ == runs_) {
      if (thread < count_) body(thread);
      return;
    }
    for (int64_t visited = 0; visited < runs_; ++visited) {
      const int64_t run = (thread + visited) % runs_;
      const int64_t stop = start_of(run + 1);
      const std::atomic_ref next(cursors_[run].next);
      while (next.load(std::memory_order_relaxed) < stop) {
        const int64_t first = next.fetch_add(step_, std::memory_order_relaxed);
        for (int64_t task = first; task < std::min(first + step_, stop); ++task) body(task);
      }
    }
  }

 private:
  struct alignas(64) Cursor {
    int64_t next;
  };

  int64_t start_of(int64_t run) const { return count_ * run / runs_; }

  int64_t count_;
  int64_t runs_;
  int64_t step_;
  std::array<Cursor, kMaxRuns> cursors_;
};

void run_for_census(Census& census, int64_t count, bool in_parallel,
                    c10::function_ref<void(int64_t)> body) {
  census.loops.emplace_back();
  for (int64_t task = 0; task < count; ++task) {
    if (in_parallel || task == 0) census.loops.back().push_back(0);
    body(task);
  }
}

}  // namespace

int64_t thread_count() {
  if (const Census* census = Census::current()) return census->threads;
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

int64_t threads_for(int64_t elements) {
  constexpr int64_t kElementsPerThread = 32'768;
  return std::clamp<int64_t>(elements / kElementsPerThread, 1, thread_count());
}

void for_ranges(int64_t count, bool in_parallel, c10::function_ref<void(int64_t, int64_t)> body) {
  if (Census* census = Census::current()) {
    const int64_t step = std::max<int64_t>(divide_up(count, in_parallel ? census->threads : 1), 1);
    run_for_census(*census, divide_up(count, step), in_parallel,
                   [&](int64_t task) { body(task * step, std::min(count, (task + 1) * step)); });
    return;
  }
  if (!in_parallel) {
    body(0, count);
    return;
  }
  // PyTorch's C function would reduce an exception to an error code.
  std::atomic_flag has_failed;
  std::exception_ptr error;
  const std::span<const Scratch::Memory> blocks = team_scratch;
  auto catching = [&](int64_t begin, int64_t end) {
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
    (*static_cast<decltype(catching)*>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, 1, call, &catching) == AOTI_TORCH_SUCCESS,
              "kiln: PyTorch could not start a parallel loop");
  if (error) std::rethrow_exception(error);
}

void for_tasks(int64_t count, bool in_parallel, c10::function_ref<void(int64_t)> body,
               c10::function_ref<void()> when_idle) {
  if (Census* census = Census::current()) {
    run_for_census(*census, count, in_parallel, body);
    return;
  }
  for_tasks_on_threads(count, in_parallel ? thread_count() : 1, body, when_idle);
}

void for_tasks_on_threads(int64_t count, int64_t threads, c10::function_ref<void(int64_t)> body,
                          c10::function_ref<void()> when_idle) {
  if (threads == 1 || count == 0 || (count == 1 && !when_idle)) {
    for (int64_t task = 0; task < count; ++task) body(task);
    return;
  }
  TaskRuns runs(count, threads);
  for_ranges(when_idle ? threads : std::min(count, threads), true,
             [&](int64_t thread, int64_t end) {
               for (; thread < end; ++thread) runs.work(thread, body);
               if (when_idle) when_idle();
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
