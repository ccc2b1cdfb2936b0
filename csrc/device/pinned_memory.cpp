#include "device/pinned_memory.h"

#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

namespace kiln {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  // Never destroyed, since blocks come back until the process ends.
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(std::max<size_t>(bytes, 1));
    const std::scoped_lock lock(mutex_);
    sizes_[reinterpret_cast<uintptr_t>(data)] = std::max<size_t>(bytes, 1);
    return {data, data, release, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  // Copies finish before they return, and nothing is cached.
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  bool holds(uintptr_t address) {
    const std::scoped_lock lock(mutex_);
    const auto block = sizes_.lower_bound(address);
    return block != sizes_.end() && address - block->first < block->second;
  }

 private:
  PinnedAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().sizes_.erase(reinterpret_cast<uintptr_t>(data));
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<uintptr_t, size_t, std::greater<>> sizes_;  // by start, highest first
};

}  // namespace

at::HostAllocator& pinned_allocator() { return PinnedAllocator::instance(); }

bool is_pinned(const void* address) {
  return PinnedAllocator::instance().holds(reinterpret_cast<uintptr_t>(address));
}

}  // namespace kiln
