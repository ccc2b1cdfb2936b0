#pragma once

#include <cstdint>
#include <string_view>

#include "codegen/features.h"

namespace kiln::cpu {

// The instruction sets that code is generated for, each a superset of the one before.
enum class Isa : uint8_t {
  Baseline,  // SSE2 on x86-64, and NEON on AArch64
  Avx2,      // x86-64-v3
  Avx512,    // x86-64-v4
};

// Dot-product instructions for int8 and bfloat16. Only the hand-written kernels use them.
struct Extensions {
  bool vnni = false;
  bool bfloat16 = false;
  bool amx = false;
};

// The best that this CPU and operating system run.
Isa host_isa();

// host_isa(), capped by KILN_MAX_ISA. Throws std::invalid_argument if that names no Isa.
Isa selected_isa();
// Those that the CPU has for selected_isa(), under the same cap.
Extensions selected_extensions();

std::string_view isa_name(Isa isa);

// The number of floats in one vector register.
int float_lanes(Isa isa);

codegen::Features features_of(Isa isa);

// Whether a masked vector load or store is a single instruction.
bool has_masked_access(Isa isa, int element_bytes);

}  // namespace kiln::cpu
