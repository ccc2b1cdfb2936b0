#include "runtime/choose_target.h"

#include "cpu/cpu_target.h"
#include "cuda/cuda_target.h"
#include "runtime/guards.h"

namespace kiln {

c10::DeviceType target_type(std::string_view name) {
  if (name == "cpu") return c10::kCPU;
  if (name == "cuda") return c10::kCUDA;
  TORCH_CHECK_VALUE(false, "kiln: there is no target '", name, "': the targets are cpu and cuda");
}

bool has_target(c10::DeviceType type) { return type == c10::kCPU || type == c10::kCUDA; }

std::unique_ptr<Target> choose_target(c10::Device device, const Settings& settings) {
  std::unique_ptr<Target> target =
      device.is_cpu()
          ? cpu::make_target(cpu::selected_isa(), cpu::selected_extensions(), settings.dump_llvm)
          : cuda::make_target(device.index(), settings.dump_llvm);
  return settings.guards ? with_guards(std::move(target)) : std::move(target);
}

}  // namespace kiln
