#include "runtime/guards.h"

#include <array>
#include <vector>

#include "compiler/traits.h"
#include "runtime/explain/journal.h"

namespace kiln {
namespace {

constexpr auto kPattern = [] {
  std::array<uint8_t, kGuardBytes> bytes{};
  bytes.fill(0xFD);
  return bytes;
}();

class GuardedTarget final : public Target {
 public:
  explicit GuardedTarget(std::unique_ptr<Target> inner) : inner_(std::move(inner)) {}

  c10::DataPtr allocate(int64_t bytes) override {
    c10::DataPtr padded = inner_->allocate(bytes + 2 * kGuardBytes);
    scramble(padded.get(), bytes + 2 * kGuardBytes);
    void* data = static_cast<std::byte*>(padded.get()) + kGuardBytes;
    const c10::DeleterFnPtr deleter = padded.get_deleter();
    return {data, padded.release_context(), deleter, native_device()};
  }

  c10::DataPtr adopt(c10::DataPtr memory, int64_t bytes) override {
    c10::DataPtr padded = allocate(bytes);
    copy(padded.get(), memory.get(), bytes, Direction::OnDevice);
    return padded;
  }

  std::unique_ptr<Queue> open_queue(int64_t arena_bytes) override {
    std::unique_ptr<Queue> queue = inner_->open_queue(arena_bytes);
    scramble(queue->arena(), arena_bytes);
    return queue;
  }

  c10::Device native_device() const override { return inner_->native_device(); }
  Traits traits() const override { return inner_->traits(); }
  Accelerator* accelerator() override { return inner_->accelerator(); }
  void copy(void* to, const void* from, int64_t bytes, Direction direction) override {
    inner_->copy(to, from, bytes, direction);
  }
  void release_unused_memory() override { inner_->release_unused_memory(); }
  MemoryUse memory_use() override { return inner_->memory_use(); }
  void reset_peak_memory() override { inner_->reset_peak_memory(); }
  std::string compile(const KernelSpec& spec) override { return inner_->compile(spec); }
  std::string identity() const override { return inner_->identity(); }
  std::shared_ptr<const Kernel> load(const KernelSpec& spec, std::string_view code) override {
    return inner_->load(spec, code);
  }

 private:
  void scramble(void* memory, int64_t bytes) {
    if (bytes > 0)
      copy(memory, std::vector<uint8_t>(bytes, 0xFF).data(), bytes, Direction::FromHost);
  }

  std::unique_ptr<Target> inner_;
};

template <typename Visit>
void for_each_guard(const Step& step, const Frame& frame, const Visit& visit) {
  for (const Address& address : step.addresses) {
    if (address.buffer < 0 || frame.slots[address.buffer].is_lent) continue;
    std::byte* start = frame.slots[address.buffer].address;
    visit(start - kGuardBytes);
    visit(start + frame.job.graph.buffers[address.buffer].bytes);
  }
}

}  // namespace

std::unique_ptr<Target> with_guards(std::unique_ptr<Target> target) {
  return std::make_unique<GuardedTarget>(std::move(target));
}

void set_guards(const Step& step, const Frame& frame) {
  for_each_guard(step, frame, [&](std::byte* guard) {
    frame.target.copy(guard, kPattern.data(), kGuardBytes, Direction::FromHost);
  });
}

void check_guards(const Step& step, const Frame& frame) {
  for_each_guard(step, frame, [&](const std::byte* guard) {
    std::array<uint8_t, kGuardBytes> found{};
    frame.target.copy(found.data(), guard, kGuardBytes, Direction::ToHost);
    TORCH_INTERNAL_ASSERT(found == kPattern, step_name(frame.job.graph, step.nodes, true),
                          " stored outside a buffer");
  });
}

}  // namespace kiln
