// Decides which of a kernel's values go through scratch memory.
#pragma once

#include <cstdint>
#include <vector>

#include "compiler/sweeps.h"

namespace kiln::cpu {

struct Schedule : Sweeps {
  // The scratch slot of a stashed value or a column's scan, or the first of a column reduction's
  // two.
  std::vector<int> slots;
  int slot_count = 0;
  bool takes_row_lanes = false;  // it can run with Tile::has_row_lanes
};

Schedule make_schedule(const KernelSpec& spec);

}  // namespace kiln::cpu
