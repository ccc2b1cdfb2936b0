#include "embedding/parallel.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace kiln::embedding {

int64_t threads_for(int64_t numbers) {
  constexpr int64_t kNumbersPerThread = 32'768;
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return std::clamp<int64_t>(numbers / kNumbersPerThread, 1, threads);
}

void run_tasks(int64_t count, int64_t threads, c10::function_ref<void(int64_t)> task) {
  std::atomic<int64_t> next{0};
  std::atomic_flag has_failed;
  std::exception_ptr error;
  auto work = [&] {
    try {
      for (int64_t index = next++; index < count; index = next++) task(index);
    } catch (...) {
      next = count;
      if (!has_failed.test_and_set()) error = std::current_exception();
    }
  };
  if (std::min(count, threads) > 1) {
    const auto call = [](int64_t, int64_t, void* context) {
      (*static_cast<decltype(work)*>(context))();
    };
    torch_parallel_for(0, std::min(count, threads), 1, call, &work);
  } else {
    work();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace kiln::embedding
