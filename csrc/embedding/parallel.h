#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace kiln::embedding {

// How many of PyTorch's threads it pays to wake for work on this many numbers.
int64_t threads_for(int64_t numbers);

// Calls task(0) to task(count - 1). Threads take tasks as they become free, since tables differ in
// their work. Rethrows the first exception.
void run_tasks(int64_t count, int64_t threads, c10::function_ref<void(int64_t)> task);

}  // namespace kiln::embedding
