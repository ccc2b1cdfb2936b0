#include "runtime/settings.h"

#include <c10/util/StringUtil.h>
#include <c10/util/env.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace kiln {
namespace {

struct Stage {
  std::string_view name;
  bool Settings::* dump;
};

constexpr auto kStages = std::to_array<Stage>({
    {"graph", &Settings::dump_graphs},
    {"plan", &Settings::dump_plans},
    {"kernel", &Settings::dump_kernels},
    {"llvm", &Settings::dump_llvm},
});

}  // namespace

Settings Settings::from_environment() {
  Settings settings{.isa = cpu::selected_isa()};

  const std::string fusion = c10::utils::get_env("KILN_FUSION").value_or("");
  if (!fusion.empty() && fusion != "0" && fusion != "1") {
    throw std::invalid_argument("KILN_FUSION is '" + fusion + "', but must be 0 or 1");
  }
  settings.fuse = fusion != "0";

  const std::string dump = c10::utils::get_env("KILN_DUMP").value_or("");
  for (const std::string_view name : c10::split(dump, ',')) {
    const auto* stage = std::ranges::find(kStages, name, &Stage::name);
    if (stage == kStages.end()) {
      throw std::invalid_argument("KILN_DUMP names '" + std::string(name) +
                                  "', but the stages are graph, plan, kernel and llvm");
    }
    settings.*(stage->dump) = true;
  }
  return settings;
}

}  // namespace kiln
