#include "cpu/cpu_target.h"

#include <cstring>

#include "cpu/codegen/codegen.h"
#include "cpu/launch.h"
#include "cpu/memory_pool.h"

namespace kiln::cpu {
namespace {

class CpuTarget final : public Target {
 public:
  CpuTarget(Isa isa, bool print_ir) : isa_(isa), print_ir_(print_ir) {}

  c10::Device native_device() const override { return c10::DeviceType::CPU; }

  c10::DataPtr allocate(int64_t bytes) override { return pool_.allocate(bytes); }
  std::byte* arena(int64_t bytes) override { return pool_.arena(bytes); }
  void copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  void release_unused_memory() override { pool_.release_unused(); }
  MemoryUse memory_use() override { return pool_.use(); }
  void reset_peak_memory() override { pool_.reset_peak(); }

  std::shared_ptr<const Kernel> compile(const KernelSpec& spec) override {
    return std::make_shared<CpuKernel>(spec, generate_object(spec, isa_, print_ir_));
  }

 private:
  Isa isa_;
  bool print_ir_;
  MemoryPool& pool_ = MemoryPool::instance();
};

}  // namespace

std::unique_ptr<Target> make_target(Isa isa, bool print_ir) {
  return std::make_unique<CpuTarget>(isa, print_ir);
}

}  // namespace kiln::cpu
