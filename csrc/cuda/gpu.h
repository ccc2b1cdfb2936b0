// One GPU, as PyTorch has set it up: its primary context, its allocator and its current stream.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/driver.h"
#include "cuda/launch.h"

namespace kiln::cuda {

class Gpu {
 public:
  // With a negative index, PyTorch's current device. Throws if it cannot be used.
  explicit Gpu(c10::DeviceIndex index);

  // Makes this the calling thread's GPU, for the driver and for PyTorch.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) { driver().push_context(gpu.context_); }
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
  };

  // While it lives, the thread's current stream is a side stream that nothing runs on.
  class CaptureScope {
   public:
    explicit CaptureScope(const Gpu& gpu);
    ~CaptureScope();
    CaptureScope(const CaptureScope&) = delete;
    CaptureScope& operator=(const CaptureScope&) = delete;

   private:
    c10::Stream outer_;
  };

  c10::Device device() const { return device_; }
  const Workspace& workspace() const { return workspace_; }
  c10::DataPtr allocate(int64_t bytes);

  // The stream for new work: PyTorch's current one. If that has changed, this first waits for the
  // last, so that Kiln's work stays in order.
  CUstream_st* stream();
  void copy(void* to, const void* from, int64_t bytes, Direction direction);
  void wait();

  void note_check() { may_have_failed_ = true; }
  bool may_have_failed() const { return may_have_failed_; }
  std::optional<int64_t> find_failure();
  void forget_failure();

  // Any thread may retire what pending work still uses. It is released by collect().
  void retire(std::function<void()> release);
  // Waits, if anything is retired. No capture may be under way.
  void collect();

 private:
  c10::Device device_;
  CUctx_st* context_ = nullptr;
  c10::Stream capture_stream_;
  c10::DataPtr workspace_memory_;
  Workspace workspace_;
  std::atomic<bool> may_have_failed_{false};
  int64_t failure_ = 0;  // as last read

  std::mutex mutex_;                         // protects the rest
  std::optional<CUstream_st*> busy_stream_;  // null is the default stream
  std::vector<std::function<void()>> retired_;
};

}  // namespace kiln::cuda
