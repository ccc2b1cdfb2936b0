// The device guard, the hooks and the allocator.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device/device.h"
#include "device/pinned_memory.h"
#include "record/generator.h"
#include "record/tensor.h"
#include "runtime/context.h"
#include "support/metrics.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

// One device with one stream. Work is ordered by the traces, so no event has to be waited for.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kKiln; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kiln_device(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "kiln: there is one device, kiln:0, and no ", device);
  }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kiln_device();
  }

  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override { return {}; }
  c10::Stream getStream(c10::Device /*device*/) const override { return stream(); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream(); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream();
  }
  c10::Stream exchangeStream(c10::Stream /*stream*/) const override { return stream(); }
  bool queryStream(const c10::Stream& /*stream*/) const override { return finish(); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { finish(); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { finish(); }

  // An event is the time at which the work before it had finished.
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    const bool is_timed = torch_versions::is_timed_event(flag);
    if (is_timed) finish();
    if (*event == nullptr) *event = new int64_t;
    *static_cast<int64_t*>(*event) = now_ns();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<int64_t*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    return static_cast<double>(*static_cast<int64_t*>(end) - *static_cast<int64_t*>(start)) / 1e6;
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return finish(); }
  void synchronizeEvent(void* /*event*/) const override { finish(); }

 private:
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kiln_device()); }
  static bool finish() {
    Context::instance().wait();
    return true;
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return kiln_device(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return new_generator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_buffer(bytes); }
  void copy_data(void* to, const void* from, size_t count) const override {
    bytes_at(to, count).copy_(bytes_at(from, count));
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override {
    Context::instance().target().reset_peak_memory();
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    // Wait for running jobs, because an arena that is in use would not be released.
    const Context::Lock lock = Context::instance().quiet_lock();
    Context::instance().target().release_unused_memory();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const MemoryUse use = Context::instance().target().memory_use();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[kAll] = {.current = use.allocated, .peak = use.peak_allocated};
    stats.reserved_bytes[kAll] = {.current = use.reserved, .peak = use.peak_reserved};
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override {
    const MemoryUse use = Context::instance().target().memory_use();
    return {use.free, use.total};
  }
};

}  // namespace

// PyTorch keeps these pointers until the process ends.
void register_allocator() { c10::SetAllocator(kKiln, new Allocator); }

void register_backend() {
  c10::impl::registerDeviceGuard(kKiln, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::setHostAllocator(kKiln, &pinned_allocator());
}

}  // namespace kiln
