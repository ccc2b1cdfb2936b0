#include "embedding/parallel.h"

#include <algorithm>
#include <atomic>

#include "cpu/threads.h"

namespace kiln::embedding {

int64_t threads_for(int64_t numbers) {
  constexpr int64_t kNumbersPerThread = 32'768;
  return std::clamp<int64_t>(numbers / kNumbersPerThread, 1, cpu::thread_count());
}

void run_tasks(int64_t count, int64_t threads, c10::function_ref<void(int64_t)> task) {
  std::atomic<int64_t> next{0};
  const int64_t workers = std::min(count, threads);
  cpu::for_ranges(workers, workers > 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    try {
      for (int64_t index = next++; index < count; index = next++) task(index);
    } catch (...) {
      next = count;
      throw;
    }
  });
}

}  // namespace kiln::embedding
