#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace kiln::embedding {

// Runs jobs in order on a thread of its own. A job that throws stays at the front, and is tried
// again when somebody waits for it, so a full disk loses nothing.
class JobQueue {
 public:
  JobQueue();
  // Drops the jobs that have not begun.
  ~JobQueue();
  JobQueue(const JobQueue&) = delete;
  JobQueue& operator=(const JobQueue&) = delete;

  // Jobs are numbered from 1.
  int64_t last() const { return last_; }
  bool is_idle();
  void add(std::function<void()> job);

  // Returns when the jobs up to that one are done, or throws the error of one that is not.
  void wait(int64_t job);

 private:
  void work();

  int64_t last_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  int64_t done_ = 0;
  std::exception_ptr error_;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace kiln::embedding
