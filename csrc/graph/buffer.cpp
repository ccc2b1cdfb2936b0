#include "graph/buffer.h"

#include <c10/util/Exception.h>

#include <vector>

#include "graph/packed.h"

namespace kiln {
namespace {

// No process can map an address with this bit, so a stray read faults instead of misreading.
constexpr uint64_t kAddressTag = uint64_t{1} << 62;
constexpr size_t kMaxBuffers = kAddressTag >> Buffer::kAddressBits;

struct LiveBuffers {
  std::mutex mutex;
  std::vector<Buffer*> by_id;
  std::vector<uint32_t> free_ids;
};

// Never destroyed: tensors may outlive static destructors.
LiveBuffers& live_buffers() {
  static auto* const buffers = new LiveBuffers;
  return *buffers;
}

uint32_t enroll(Buffer* buffer, int64_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, bytes >= 0 && bytes < Buffer::kMaxBytes, "kiln: a tensor of ",
                   static_cast<uint64_t>(bytes), " bytes is past the device's limit of ",
                   Buffer::kMaxBytes >> 30, " GiB");
  LiveBuffers& live = live_buffers();
  const std::scoped_lock lock(live.mutex);
  if (live.free_ids.empty()) {
    TORCH_CHECK_WITH(OutOfMemoryError, live.by_id.size() < kMaxBuffers, "kiln: more than ",
                     kMaxBuffers, " storages are alive");
    live.by_id.push_back(buffer);
    return static_cast<uint32_t>(live.by_id.size() - 1);
  }
  const uint32_t id = live.free_ids.back();
  live.free_ids.pop_back();
  live.by_id[id] = buffer;
  return id;
}

void end_read(void* lent) { BufferRef::reclaim(static_cast<Buffer*>(lent)); }

}  // namespace

uint64_t Buffer::next_serial() {
  static constinit std::atomic<uint64_t> last{0};
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

Buffer::Buffer(int64_t bytes) : bytes_(bytes), serial_(next_serial()), id_(enroll(this, bytes)) {}

void Buffer::release_resources() {
  if (std::exchange(is_retained_, false)) retained_bytes() -= bytes_;
  memory_.clear();
  note_write();
}

Buffer::~Buffer() {
  Buffer::release_resources();
  LiveBuffers& live = live_buffers();
  const std::scoped_lock lock(live.mutex);
  live.by_id[id_] = nullptr;
  live.free_ids.push_back(id_);
}

void* Buffer::address() const {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is a name, never dereferenced
  return reinterpret_cast<void*>(kAddressTag | (uint64_t{id_} << kAddressBits));
}

std::pair<Buffer*, int64_t> Buffer::at_address(const void* address) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(address) ^ kAddressTag;
  const uint64_t id = bits >> kAddressBits;
  LiveBuffers& live = live_buffers();
  const std::scoped_lock lock(live.mutex);
  return {id < live.by_id.size() ? live.by_id[id] : nullptr, bits % kMaxBytes};
}

std::mutex& Buffer::address_mutex() { return live_buffers().mutex; }

void Buffer::mark_unreachable() {
  reachable_.store(false, std::memory_order_relaxed);
  is_retained_ = is_pending_input.load(std::memory_order_relaxed);
  if (is_retained_) retained_bytes() += bytes_;
}

std::atomic<int64_t>& Buffer::retained_bytes() {
  static std::atomic<int64_t> bytes{0};
  return bytes;
}

void Buffer::fill(c10::DataPtr memory) {
  memory_ = std::move(memory);
  note_write();
  state_.store(State::Ready, std::memory_order_release);
}

void Buffer::raise_if_failed() const {
  if (state() == State::Failed) std::rethrow_exception(error_);
}

void Buffer::fail_from(int64_t first, const std::exception_ptr& error) {
  LiveBuffers& live = live_buffers();
  const std::scoped_lock lock(live.mutex);
  for (Buffer* buffer : live.by_id) {
    if (buffer == nullptr || buffer->ticket < first || buffer->state() != State::Ready) continue;
    ++buffer->version_;
    buffer->error_ = error;
    buffer->state_ = State::Failed;
  }
}

void Buffer::forget_failure() {
  if (state() != State::Failed) return;
  error_ = nullptr;
  state_ = State::Empty;
}

void Buffer::note_write() {
  ++version_;
  if (may_be_packed && may_be_packed.exchange(false)) packed::drop(*this);
}

std::optional<uint64_t> Buffer::version() const {
  if (state() != State::Ready || writable_loans_ > 0) return std::nullopt;
  return version_;
}

c10::DataPtr Buffer::lend(bool for_writing, int64_t byte_offset) {
  const c10::DeleterFnPtr end_write = [](void* lent) {
    const BufferRef buffer = BufferRef::reclaim(static_cast<Buffer*>(lent));
    buffer->note_write();
    --buffer->writable_loans_;
  };
  if (for_writing) ++writable_loans_;
  return {data() + byte_offset, BufferRef::reclaim_copy(this).release(),
          for_writing ? end_write : end_read, memory_.device()};
}

Buffer* Buffer::lender_of(const c10::DataPtr& memory) {
  return memory.cast_context<Buffer>(end_read);
}

Hold::Hold(BufferRef buffer, bool writes) : buffer_(std::move(buffer)), writes_(writes) {
  if (writes) {
    buffer_->state_.store(Buffer::State::InFlight, std::memory_order_relaxed);
  } else {
    ++buffer_->readers_;
  }
}

Hold& Hold::operator=(Hold&& other) noexcept {
  end();
  buffer_ = std::move(other.buffer_);
  writes_ = other.writes_;
  return *this;
}

void Hold::end(c10::DataPtr memory) {
  if (!buffer_) return;
  const BufferRef buffer = std::move(buffer_);
  if (!writes_) {
    --buffer->readers_;
  } else if (buffer->memory_) {
    buffer->note_write();
    buffer->state_ = Buffer::State::Ready;
  } else if (memory) {
    buffer->fill(std::move(memory));
  } else {
    buffer->state_ = Buffer::State::Empty;
  }
}

void Hold::fail(const std::exception_ptr& error) {
  if (!buffer_) return;
  const BufferRef buffer = std::move(buffer_);
  buffer->note_write();
  buffer->error_ = error;
  buffer->state_ = Buffer::State::Failed;
}

}  // namespace kiln
