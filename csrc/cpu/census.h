// Records how each launch is split into tasks, to predict how it would scale to more threads than
// there are cores.
#pragma once

#include <cstdint>
#include <vector>

namespace kiln::cpu {

// While one exists, its thread's launches are split for `threads` threads and run on that thread
// alone.
class Census {
 public:
  // For each task of a loop, the multiplications that it noted. A loop on one thread is one task.
  using Loop = std::vector<int64_t>;

  explicit Census(int64_t threads);
  ~Census();
  Census(const Census&) = delete;
  Census& operator=(const Census&) = delete;

  static Census* current();
  static void note_size(int64_t multiplications);

  const int64_t threads;
  std::vector<Loop> loops;
};

}  // namespace kiln::cpu
