#include "cpu/cpu_target.h"

#include <cstring>

#include "compiler/traits.h"
#include "cpu/codegen/codegen.h"
#include "cpu/handwritten/kernels.h"
#include "cpu/launch.h"
#include "cpu/memory_pool.h"
#include "cpu/threads.h"
#include "graph/packed.h"
#include "support/build_id.h"

namespace kiln::cpu {
namespace {

// If an allocation fails, drops the packed weights and retries.
c10::DataPtr before_packed_copies(const auto& allocate) {
  try {
    return allocate();
  } catch (const c10::OutOfMemoryError&) {
    if (!packed::drop_all()) throw;
  }
  return allocate();
}

// Runs each launch at once, on the calling thread and its team.
class CpuQueue final : public Queue {
 public:
  CpuQueue(c10::DataPtr arena, const VectorLoops& loops)
      : arena_(std::move(arena)), loops_(loops) {}

  std::byte* arena() override { return static_cast<std::byte*>(arena_.get()); }

  void enqueue(const Launch& launch) override {
    if (status_.failed_step >= 0) return;
    const auto& [step, any_kernel, handwritten, geometry, addresses, params, sources, ticket] =
        launch;
    const auto* kernel = static_cast<const CpuKernel*>(any_kernel);
    const bool passed =
        handwritten != nullptr
            ? run_handwritten({*handwritten, kernel, geometry, addresses, params, loops_, sources})
            : kernel->launch(geometry, addresses, params);
    if (!passed) status_.failed_step = step;
  }

  Status poll() override { return status_; }
  Status wait() override { return status_; }

 private:
  c10::DataPtr arena_;
  const VectorLoops& loops_;
  Status status_;
};

class CpuTarget final : public Target {
 public:
  CpuTarget(Isa isa, Extensions extensions, bool print_ir)
      : isa_(isa), loops_(vector_loops(isa, extensions)), print_ir_(print_ir) {}

  c10::Device native_device() const override { return c10::DeviceType::CPU; }

  Traits traits() const override {
    return {
        // Past these, registers run out and compile time grows faster than fusion pays.
        .max_accesses = 32,
        .max_instrs = 192,
        // A cache line: threads that write neighbouring buffers do not share one.
        .alignment = 64,
        .max_pooling_taps = 9,
        .max_phase_launches = 64,
        // Up to this, gathering patches costs too much compared with multiplying them.
        .max_narrow_width = 64,
        // A block of the gradient is then compact.
        .channel_run = 32,
        .reads_nibbles = nibble_block_columns() > 0,
        .has_handwritten_kernels = true,
        .has_scans = true,
        .lends_results = true,
    };
  }

  c10::DataPtr allocate(int64_t bytes) override {
    return before_packed_copies([&] { return pool_.allocate(bytes); });
  }
  c10::DataPtr adopt(c10::DataPtr memory, int64_t bytes) override {
    return pool_.adopt(std::move(memory), bytes);
  }
  std::unique_ptr<Queue> open_queue(int64_t arena_bytes) override {
    Scratch::reserve();
    return std::make_unique<CpuQueue>(
        before_packed_copies([&] { return pool_.arena(arena_bytes); }), loops_);
  }
  void copy(void* to, const void* from, int64_t bytes, Direction /*direction*/) override {
    std::memcpy(to, from, bytes);
  }
  void release_unused_memory() override {
    packed::drop_all();
    pool_.release_unused();
  }
  MemoryUse memory_use() override { return pool_.use(); }
  void reset_peak_memory() override { pool_.reset_peak(); }

  std::string compile(const KernelSpec& spec) override {
    return generate_object(spec, isa_, print_ir_);
  }

  std::shared_ptr<const Kernel> load(const KernelSpec& spec, std::string_view code) override {
    return std::make_shared<CpuKernel>(spec, isa_, code);
  }

  // Code is generated for an instruction set and never for a particular CPU.
  std::string identity() const override { return std::string(isa_name(isa_)) + ' ' + build_id(); }

 private:
  Isa isa_;
  VectorLoops loops_;
  bool print_ir_;
  MemoryPool& pool_ = MemoryPool::instance();
};

}  // namespace

std::unique_ptr<Target> make_target(Isa isa, Extensions extensions, bool print_ir) {
  return std::make_unique<CpuTarget>(isa, extensions, print_ir);
}

}  // namespace kiln::cpu
