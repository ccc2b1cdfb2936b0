// What the launcher knows of a kernel, to choose a way of running it.
#pragma once

#include <vector>

#include "compiler/ir.h"
#include "cpu/isa.h"

namespace kiln::cpu {

struct AccessSummary {
  Prim prim = Prim::Load;
  InnerStride inner = InnerStride::Unit;
  int64_t item_bytes = 0;
  bool is_in_pass = false;  // and not only in what follows the passes

  // It reads or writes the elements that its strides name, so a copy can replace them.
  bool is_plain() const { return prim == Prim::Load || prim == Prim::Store; }
};

// Rough numbers of instructions, for one vector.
struct Costs {
  int64_t element = 0;  // in the inner loops of all passes
  int64_t tail = 0;     // more for a vector that is not full
  int64_t line = 0;     // around those inner loops
  int64_t row = 0;      // once for each row
  // Less when each lane has a row: for lanes that load one by one or wait for each other, and for
  // a reduction's last steps.
  int64_t lane_by_lane = 0;
  int64_t across_lanes = 0;
};

// A line of scratch memory in which a pass leaves each column's accumulator, or its rounding error.
struct TotalSlot {
  int64_t slot;
  int64_t pass;
  int64_t item_bytes;
};

struct KernelSummary {
  LoopKind kind = LoopKind::Pointwise;
  Isa isa = Isa::Baseline;
  int64_t lanes = 0;
  std::vector<AccessSummary> accesses;
  int64_t work = 0;  // for each element, with its traffic in memory
  int64_t reduction_count = 0;
  int64_t slot_count = 0;
  int64_t pass_count = 0;
  bool takes_row_lanes = false;
  bool only_reduces = false;  // in one pass, which stores and checks nothing
  bool scans = false;         // so its reduced loop cannot be split
  Costs costs;
  std::vector<TotalSlot> total_slots;
};

KernelSummary summarize(const KernelSpec& spec, Isa isa);

}  // namespace kiln::cpu
