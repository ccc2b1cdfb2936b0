// Runs a kernel's blocks and warps.
#pragma once

#include "program.h"

namespace stand_in {

struct GridShape {
  unsigned x;
  unsigned y;
  unsigned threads;
};

// Throws std::runtime_error where a GPU would fault, hang or be free to do either.
void run_grid(const Program& program, GridShape shape, std::span<std::byte> argument);

}  // namespace stand_in
