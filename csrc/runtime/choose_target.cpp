#include "runtime/choose_target.h"

#include "cpu/cpu_target.h"
#include "runtime/guards.h"

namespace kiln {

std::unique_ptr<Target> choose_target(const Settings& settings) {
  std::unique_ptr<Target> target =
      cpu::make_target(cpu::selected_isa(), cpu::selected_extensions(), settings.dump_llvm);
  return settings.guards ? with_guards(std::move(target)) : std::move(target);
}

}  // namespace kiln
