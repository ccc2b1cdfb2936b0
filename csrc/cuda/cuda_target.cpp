#include "cuda/cuda_target.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "compiler/traits.h"
#include "cuda/aten_calls.h"
#include "cuda/codegen.h"
#include "cuda/graphs.h"
#include "support/build_id.h"

namespace kiln::cuda {
namespace {

// The allocator frees in stream order, so the executor may release memory as soon as it has
// submitted the last launch that uses it.
class CudaQueue final : public Queue {
 public:
  CudaQueue(Gpu& gpu, int64_t arena_bytes)
      : gpu_(gpu), scope_(gpu), stream_(gpu.stream()), arena_(gpu.allocate(arena_bytes)) {}

  std::byte* arena() override { return static_cast<std::byte*>(arena_.get()); }

  void enqueue(const Launch& launch) override {
    static_cast<const CudaKernel*>(launch.kernel)
        ->for_each_node(launch,
                        [&](const KernelNode& node, const Grid&) { launch_node(node, stream_); });
  }

  Status poll() override { return {}; }
  Status wait() override {
    gpu_.wait();
    return {};
  }

 private:
  Gpu& gpu_;
  Gpu::Scope scope_;
  CUstream_st* stream_;
  c10::DataPtr arena_;
};

class CudaAccelerator final : public Accelerator {
 public:
  explicit CudaAccelerator(Gpu& gpu) : gpu_(gpu), graphs_(gpu) {}

  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack) override {
    const Gpu::Scope scope(gpu_);
    gpu_.stream();
    call_on(gpu_.device(), op, stack);
  }

  at::Generator make_generator(int64_t seed) override {
    at::Generator generator = at::detail::getCUDAHooks().getNewGenerator(gpu_.device().index());
    generator.set_current_seed(seed);
    return generator;
  }

  void wait() override {
    gpu_.wait();
    gpu_.collect();
  }
  bool may_have_failed() const override { return gpu_.may_have_failed(); }
  std::optional<int64_t> find_failure() override { return gpu_.find_failure(); }
  void forget_failure() override { gpu_.forget_failure(); }

  bool can_capture(const Operator& op) const override { return suits_graph(op); }
  std::unique_ptr<LaunchGraph> capture(c10::function_ref<void(Launcher&)> work) override {
    return graphs_.capture(work);
  }

 private:
  Gpu& gpu_;
  Graphs graphs_;
};

class CudaTarget final : public Target {
 public:
  CudaTarget(c10::DeviceIndex index, bool print_ir)
      : gpu_(index), accelerator_(gpu_), print_ir_(print_ir) {
    TORCH_WARN_ONCE(
        "kiln: the CUDA target has been tested against an emulated GPU, but has never run "
        "on hardware. Check its results before you rely on them");
  }

  c10::Device native_device() const override { return gpu_.device(); }
  Accelerator* accelerator() override { return &accelerator_; }

  Traits traits() const override {
    return {
        // Such a kernel still fits a thread's 255 registers.
        .max_accesses = 32,
        .max_instrs = 192,
        // What cuBLAS and cuDNN want of their operands.
        .alignment = 256,
        .max_pooling_taps = 9,
        // These only shape work that is then left to ATen.
        .max_phase_launches = 0,
        .max_narrow_width = 0,
        .channel_run = 1,
        .reads_nibbles = false,
        .has_handwritten_kernels = false,
        // In eager's order, a scan would be one thread's work.
        .has_scans = false,
        // A graph's temporaries have to stay where they were captured.
        .lends_results = false,
    };
  }

  c10::DataPtr allocate(int64_t bytes) override { return gpu_.allocate(bytes); }
  c10::DataPtr adopt(c10::DataPtr memory, int64_t /*bytes*/) override { return memory; }
  std::unique_ptr<Queue> open_queue(int64_t arena_bytes) override {
    return std::make_unique<CudaQueue>(gpu_, arena_bytes);
  }
  void copy(void* to, const void* from, int64_t bytes, Direction direction) override {
    gpu_.copy(to, from, bytes, direction);
  }

  void release_unused_memory() override {
    gpu_.collect();
    allocator().emptyCache();
  }

  MemoryUse memory_use() override {
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto stats = allocator().getDeviceStats(gpu_.device().index());
    const auto [free, total] = allocator().getMemoryInfo(gpu_.device().index());
    return {.allocated = stats.allocated_bytes[kAll].current,
            .peak_allocated = stats.allocated_bytes[kAll].peak,
            .reserved = stats.reserved_bytes[kAll].current,
            .peak_reserved = stats.reserved_bytes[kAll].peak,
            .free = static_cast<int64_t>(free),
            .total = static_cast<int64_t>(total)};
  }

  void reset_peak_memory() override { allocator().resetPeakStats(gpu_.device().index()); }

  std::string compile(const KernelSpec& spec) override { return generate_ptx(spec, print_ir_); }

  std::shared_ptr<const Kernel> load(const KernelSpec& spec, std::string_view code) override {
    return std::make_shared<CudaKernel>(gpu_, spec, code);
  }

  // PTX is the same for every GPU.
  std::string identity() const override { return "ptx " + build_id(); }

 private:
  static c10::DeviceAllocator& allocator() { return *c10::getDeviceAllocator(c10::kCUDA); }

  Gpu gpu_;
  CudaAccelerator accelerator_;
  bool print_ir_;
};

}  // namespace

std::unique_ptr<Target> make_target(c10::DeviceIndex index, bool print_ir) {
  return std::make_unique<CudaTarget>(index, print_ir);
}

}  // namespace kiln::cuda
