// Copies a batch of matrices from one layout to another, transposing them in registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/isa.h"

namespace kiln::cpu {

// The strides are in bytes.
struct StridedBlock {
  std::byte* data = nullptr;
  int64_t batch = 0;
  int64_t row = 0;
  int64_t column = 0;
};

struct CopyShape {
  int64_t item_bytes = 0;  // 1, 2, 4 or 8
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t columns = 1;
};

// It touches no bytes but the elements'. The blocks must not overlap.
void strided_copy(const StridedBlock& from, const StridedBlock& to, const CopyShape& shape,
                  Isa isa);

}  // namespace kiln::cpu
