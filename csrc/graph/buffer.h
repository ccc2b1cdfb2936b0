// The bytes behind a kiln storage, which exist only once something needs them.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/intrusive_ptr.h>

#include <c10/util/SmallVector.h>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <utility>

namespace kiln {

class Buffer;
class Trace;
using BufferRef = c10::intrusive_ptr<Buffer>;

class Buffer final : public c10::intrusive_ptr_target {
 public:
  static constexpr int kAddressBits = 38;
  static constexpr int64_t kMaxBytes = int64_t{1} << kAddressBits;

  explicit Buffer(int64_t bytes);
  ~Buffer() override;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  int64_t bytes() const { return bytes_; }

  // What PyTorch sees as the data pointer. It tells storages apart by it and builds new storages
  // from it, so each buffer has a range of its own. The range is never mapped.
  void* address() const;
  // The buffer whose range holds `address` (or null), and the byte offset within it.
  static std::pair<Buffer*, int64_t> at_address(const void* address);
  static std::mutex& address_mutex();

  bool is_reachable() const { return reachable_.load(std::memory_order_relaxed); }
  // Called by the storage's deleter, on any thread and without a lock.
  void mark_unreachable();

  // The bytes of inputs that only a pending trace keeps alive.
  static std::atomic<int64_t>& pinned_bytes();
  std::atomic<bool> is_pending_input{false};
  // A module's parameter or buffer, which has to outlive a step that fails.
  std::atomic<bool> is_state{false};

  struct PendingUse {
    Trace* trace;
    int32_t slot;
  };

  // The context's lock guards the rest.
  c10::DataPtr memory;
  // Set while the contents are lost to a failure; reading raises it.
  std::exception_ptr error;
  // Several threads' traces may read it. One that writes it has it alone.
  c10::SmallVector<PendingUse, 1> pending;
  // A capture's buffer outlives its runs, but has memory only until a run releases it.
  bool is_scratch = false;
  // Its memory is part of something else, so the bytes around it are not Kiln's.
  bool is_lent = false;

 private:
  int64_t bytes_;
  uint32_t id_;
  std::atomic<bool> reachable_{true};
  bool is_pinned_ = false;
};

}  // namespace kiln
