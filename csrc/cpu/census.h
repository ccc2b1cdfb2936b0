// Notes how each launch is cut into tasks, to see how it would spread over more threads than there
// are cores.
#pragma once

#include <cstdint>
#include <vector>

namespace kiln::cpu {

// While one exists, its thread's launches are split for `threads` threads and run on itself alone.
class Census {
 public:
  struct Loop {
    int32_t routine;                // its Kind, or -1 for a generated kernel
    std::vector<int64_t> task_ns;
  };

  explicit Census(int64_t threads);
  ~Census();
  Census(const Census&) = delete;
  Census& operator=(const Census&) = delete;

  static Census* current();

  const int64_t threads;
  int32_t routine = -1;
  std::vector<Loop> loops;
};

}  // namespace kiln::cpu
