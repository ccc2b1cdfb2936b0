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

std::string variable(const char* name) { return c10::utils::get_env(name).value_or(""); }

int level(const char* name, int when_unset, int highest) {
  const std::string text = variable(name);
  if (text.empty()) return when_unset;
  if (text.size() == 1 && text[0] >= '0' && text[0] <= '0' + highest) return text[0] - '0';
  throw std::invalid_argument(
      c10::str(name, " is '", text, "', but must be ", highest == 1 ? "0 or 1" : "0, 1 or 2"));
}

std::string find_cache_folder() {
  if (std::string chosen = variable("KILN_CACHE_DIR"); !chosen.empty()) return chosen;
  // The XDG specification says to ignore a relative path.
  if (const std::string base = variable("XDG_CACHE_HOME"); base.starts_with('/'))
    return base + "/torch_kiln";
  const std::string home = variable("HOME");
  return home.empty() ? "" : home + "/.cache/torch_kiln";
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;

  settings.target = variable("KILN_TARGET");
  settings.fuse = level("KILN_FUSION", 1, 1) == 1;
  settings.debug = level("KILN_DEBUG", 0, 2);
  settings.guards = level("KILN_GUARDS", 0, 1) == 1;
  settings.verifies = level("KILN_VERIFY", 0, 1) == 1 || settings.guards;
  settings.cache_folder = find_cache_folder();

  const std::string dump = variable("KILN_DUMP");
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
