// Assigns memory to temporaries: in one arena, or inside results that are not yet written.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kiln {

// The memory of one temporary, and of the later ones that reuse it in place.
struct LiveRange {
  int64_t bytes;
  int32_t first_step;
  int32_t last_step;

  int32_t host = -1;
  int64_t offset = 0;
};

// A result's memory. It exists from the start of a run, so it can hold temporaries until it is
// written.
struct Host {
  int32_t buffer;
  int32_t first_step;
  int64_t bytes;

  int64_t used = 0;
};

// Places the ranges, which are in the order of their first steps. Returns the arena's size.
int64_t lay_out_arena(std::span<LiveRange> ranges, std::vector<Host> hosts);

}  // namespace kiln
