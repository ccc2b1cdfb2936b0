#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace kiln::cpu {
namespace {

struct IsaTraits {
  std::string_view name;
  int float_lanes;
};

const IsaTraits& traits(Isa isa) {
  static constexpr std::array<IsaTraits, 3> kTable{{
      {.name = "baseline", .float_lanes = 4},
      {.name = "avx2", .float_lanes = 8},
      {.name = "avx512", .float_lanes = 16},
  }};
  return kTable.at(static_cast<size_t>(isa));
}

}  // namespace

Isa host_isa() {
#ifdef __x86_64__
  // These also check that the operating system saves the wide registers.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("x86-64-v4")) {
    return Isa::Avx512;
  }
  if (__builtin_cpu_supports("x86-64-v3")) {
    return Isa::Avx2;
  }
#endif
  return Isa::Baseline;
}

Isa selected_isa() {
  const char* cap = std::getenv("KILN_MAX_ISA");
  if (cap == nullptr || *cap == '\0') {
    return host_isa();
  }
  for (const Isa isa : {Isa::Baseline, Isa::Avx2, Isa::Avx512}) {
    if (isa_name(isa) == cap) {
      return std::min(isa, host_isa());
    }
  }
  throw std::invalid_argument("KILN_MAX_ISA is '" + std::string(cap) +
                              "', but must be avx512, avx2 or baseline");
}

std::string_view isa_name(Isa isa) { return traits(isa).name; }

int float_lanes(Isa isa) { return traits(isa).float_lanes; }

bool has_masked_access(Isa isa, int element_bytes) {
  return isa == Isa::Avx512 || (isa == Isa::Avx2 && element_bytes >= 4);
}

}  // namespace kiln::cpu
