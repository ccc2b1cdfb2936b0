// What the environment asks for. It is read once, when the device is registered.
#pragma once

#include <string>

namespace kiln {

struct Settings {
  std::string target;        // KILN_TARGET; empty if it is not set
  bool fuse = true;          // KILN_FUSION
  int debug = 0;             // KILN_DEBUG
  bool guards = false;       // KILN_GUARDS
  bool verifies = false;     // KILN_VERIFY, or KILN_GUARDS
  std::string cache_folder;  // KILN_CACHE_DIR; empty if there is none
                             // KILN_DUMP
  bool dump_graphs = false;
  bool dump_plans = false;
  bool dump_kernels = false;
  bool dump_llvm = false;

  // Throws std::invalid_argument for an invalid value.
  static Settings from_environment();
};

}  // namespace kiln
