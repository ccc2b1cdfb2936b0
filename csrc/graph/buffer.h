// The bytes behind a kiln storage, which are allocated only once something needs them.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/intrusive_ptr.h>

#include <c10/util/SmallVector.h>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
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
  static std::atomic<int64_t>& retained_bytes();
  std::atomic<bool> is_pending_input{false};
  // Marks a module's parameter or buffer, which must survive a failed step.
  std::atomic<bool> is_state{false};

  // For graph/packed.h, whose lock protects `wasted_packings`.
  std::atomic<bool> may_be_packed{false};
  uint8_t wasted_packings = 0;
  // A matmul with few rows has read it in place, without packing. Decoding spends most of its time
  // in those, so a packed copy would double the model's memory and speed up only the prompts.
  std::atomic<bool> is_streamed{false};

  // On an accelerator: the ticket of the launch that completes its first contents.
  std::atomic<int64_t> ticket{0};
  // Fails every buffer whose ticket is `first` or later. No job may be running.
  static void fail_from(int64_t first, const std::exception_ptr& error);

  // Increases with each new buffer.
  uint64_t serial() const { return serial_; }
  static uint64_t next_serial();

  struct PendingUse {
    Trace* trace;
    int32_t slot;
  };
  // Several threads' traces may read the buffer, but a trace that writes it has exclusive use. The
  // context's lock protects this list.
  c10::SmallVector<PendingUse, 1> pending;

  enum class State : uint8_t {
    Empty,
    Ready,
    InFlight,  // a job is writing it
    Failed,    // its contents are lost, and reading raises the error
  };
  State state() const { return state_.load(std::memory_order_acquire); }
  // Whether a running job's use conflicts with this one.
  bool is_busy(bool for_writing) const {
    return state() == State::InFlight || (for_writing && readers_ > 0);
  }

  // The rest is for a caller that has claimed the buffer.
  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  // Marks the buffer ready. A placeholder that no job will use may be given no memory.
  void fill(c10::DataPtr memory);
  void raise_if_failed() const;
  void forget_failure();

  // Every write passes through here.
  void note_write();
  // Equal versions mean equal contents. There is none while a write may be under way.
  std::optional<uint64_t> version() const;
  // Lends the memory to code outside the jobs. The loan keeps the buffer alive.
  c10::DataPtr lend(bool for_writing, int64_t byte_offset = 0);
  // The buffer that lent this memory for reading, or null.
  static Buffer* lender_of(const c10::DataPtr& memory);

 private:
  friend class Hold;
  friend BufferRef;

  // Frees the memory early, because a weak reference delays the destructor.
  void release_resources() override;

  int64_t bytes_;
  uint64_t serial_;
  uint32_t id_;
  std::atomic<bool> reachable_{true};
  bool is_retained_ = false;
  std::atomic<State> state_{State::Empty};
  std::atomic<int32_t> readers_{0};  // jobs
  std::atomic<int32_t> writable_loans_{0};
  std::atomic<uint64_t> version_{0};
  c10::DataPtr memory_;
  std::exception_ptr error_;
};

// A job's use of a buffer. It begins under the context's lock, and ends without it.
class Hold {
 public:
  Hold() = default;
  Hold(BufferRef buffer, bool writes);
  Hold(Hold&& other) noexcept = default;
  Hold& operator=(Hold&& other) noexcept;
  ~Hold() { end(); }

  const BufferRef& buffer() const { return buffer_; }
  // A buffer that had no memory takes `memory`.
  void end(c10::DataPtr memory = {});
  void fail(const std::exception_ptr& error);

 private:
  BufferRef buffer_;
  bool writes_ = false;
};

}  // namespace kiln
