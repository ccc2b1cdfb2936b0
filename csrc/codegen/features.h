// What the code generator may assume of the hardware.
#pragma once

#include <cstdint>

namespace kiln::codegen {

struct Features {
  uint8_t lanes = 1;  // of a vector of floats
  bool has_fma = false;
  bool has_half_conversion = false;  // one instruction converts between float16 and float32
  bool has_scalef = false;           // AVX-512's
  bool has_libm = false;
};

}  // namespace kiln::codegen
