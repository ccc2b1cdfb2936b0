#include "embedding/storage/job_queue.h"

namespace kiln::embedding {

JobQueue::JobQueue() : thread_(&JobQueue::work, this) {}

JobQueue::~JobQueue() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

bool JobQueue::is_idle() {
  const std::scoped_lock lock(mutex_);
  return done_ == last_;
}

void JobQueue::add(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  ++last_;
  changed_.notify_all();
}

void JobQueue::wait(int64_t job) {
  std::unique_lock lock(mutex_);
  if (done_ >= job) return;
  error_ = nullptr;
  changed_.notify_all();
  changed_.wait(lock, [&] { return done_ >= job || error_; });
  if (done_ < job) std::rethrow_exception(error_);
}

void JobQueue::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_stopping_ || (!jobs_.empty() && !error_); });
    if (is_stopping_) return;
    std::function<void()>& job = jobs_.front();
    lock.unlock();
    std::exception_ptr error;
    try {
      job();
      job = nullptr;
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    error_ = error;
    if (!error) {
      jobs_.pop_front();
      ++done_;
    }
    changed_.notify_all();
  }
}

}  // namespace kiln::embedding
