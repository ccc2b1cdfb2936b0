#include "cpu/isa.h"

#include <ATen/cpu/Utils.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace kiln::cpu {
namespace {

#ifdef __aarch64__
constexpr bool kBaselineIsNeon = true;
#else
constexpr bool kBaselineIsNeon = false;
#endif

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

struct Cap {
  std::string_view name;
  Isa isa;
  Extensions extensions;
};

const Cap& selected_cap() {
  static constexpr auto kCaps = std::to_array<Cap>({
      {"amx", Isa::Avx512, {.vnni = true, .bfloat16 = true, .amx = true}},
      {"avx512_bf16", Isa::Avx512, {.vnni = true, .bfloat16 = true}},
      {"avx512_vnni", Isa::Avx512, {.vnni = true}},
      {"avx2_vnni", Isa::Avx2, {.vnni = true}},
      {"avx512", Isa::Avx512, {}},
      {"avx2", Isa::Avx2, {}},
      {"baseline", Isa::Baseline, {}},
  });
  const char* name = std::getenv("KILN_MAX_ISA");
  if (name == nullptr || *name == '\0') return kCaps.front();
  const auto* cap = std::ranges::find(kCaps, name, &Cap::name);
  if (cap != kCaps.end()) return *cap;
  throw std::invalid_argument(
      "KILN_MAX_ISA is '" + std::string(name) +
      "', but must be amx, avx512_bf16, avx512_vnni, avx2_vnni, avx512, avx2 or baseline");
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

Isa selected_isa() { return std::min(selected_cap().isa, host_isa()); }

Extensions selected_extensions() {
  Extensions found;
#ifdef __x86_64__
  const Extensions& allowed = selected_cap().extensions;
  const Isa isa = selected_isa();
  if (isa == Isa::Avx2) found.vnni = allowed.vnni && __builtin_cpu_supports("avxvnni");
  if (isa != Isa::Avx512) return found;
  found.vnni = allowed.vnni && __builtin_cpu_supports("avx512vnni");
  found.bfloat16 = allowed.bfloat16 && __builtin_cpu_supports("avx512bf16");
  // PyTorch asks the operating system for the tiles' registers.
  found.amx = allowed.amx && found.vnni && found.bfloat16 && __builtin_cpu_supports("amx-bf16") &&
              __builtin_cpu_supports("amx-int8") && at::cpu::init_amx();
#endif
  return found;
}

std::string_view isa_name(Isa isa) { return traits(isa).name; }

int float_lanes(Isa isa) { return traits(isa).float_lanes; }

codegen::Features features_of(Isa isa) {
  return {.lanes = static_cast<uint8_t>(float_lanes(isa)),
          .has_fma = kBaselineIsNeon || isa != Isa::Baseline,
          // NEON has one too, but LLVM 19 crashes on a vector of one float16 there.
          .has_half_conversion = isa != Isa::Baseline,
          .has_scalef = isa == Isa::Avx512,
          .has_libm = true};
}

bool has_masked_access(Isa isa, int element_bytes) {
  return isa == Isa::Avx512 || (isa == Isa::Avx2 && element_bytes >= 4);
}

}  // namespace kiln::cpu
