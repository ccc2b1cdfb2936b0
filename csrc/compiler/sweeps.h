// Decides in which loop, and in which pass over a row, each instruction of a kernel runs.
#pragma once

#include <cstdint>
#include <vector>

#include "compiler/ir.h"

namespace kiln {

// The loops that a value changes along. It is computed outside the others.
using Variation = uint8_t;
inline constexpr Variation kUniform = 0;
inline constexpr Variation kPerRow = 1;
inline constexpr Variation kAlongReduced = 2;
inline constexpr Variation kAlongInner = 4;
inline constexpr Variation kEverywhere = kPerRow | kAlongReduced | kAlongInner;

// How many of the outer and the middle loop, from the outside, are not reduced.
inline int free_loops(LoopKind kind) {
  if (kind == LoopKind::Pointwise) return 2;
  return kind == LoopKind::Columns ? 0 : 1;
}

using InstrIds = std::vector<int>;

// One sweep over the reduced loops.
struct Pass {
  InstrIds reductions;
  // Values that the CPU reads back from scratch memory: a row's costly ones, which this pass leaves
  // for a later one, or a column's, which are computed just before it.
  InstrIds stashed;
  // Stores and checks. Only the last pass has them, so that every load sees the old contents.
  InstrIds effects;
};

struct Sweeps {
  std::vector<Variation> variation;
  std::vector<Pass> passes;
  InstrIds scans;        // each pass that needs one runs it again
  InstrIds row_effects;  // run once for each row, after the passes
};

Sweeps find_sweeps(const KernelSpec& spec);

// The instructions that `roots` need, roots included and in order. Those that `is_known` accepts
// are left out with all that only they need; a reduction's operand belongs to an earlier pass.
template <typename IsKnown>
InstrIds needed_by(const KernelSpec& spec, const InstrIds& roots, const IsKnown& is_known) {
  std::vector<bool> is_needed(spec.body.size());
  for (const int root : roots) is_needed[root] = true;
  InstrIds needed;
  for (int id = static_cast<int>(spec.body.size()); id-- > 0;) {
    if (!is_needed[id] || is_known(id)) continue;
    needed.insert(needed.begin(), id);
    if (is_reduction(spec.body[id].prim)) continue;
    for (const int operand : spec.body[id].operands) {
      if (operand >= 0) is_needed[operand] = true;
    }
  }
  return needed;
}

DType accumulator_dtype(const Instr& reduction);

// What a pass computes: its effects, and the operands of its reductions.
InstrIds roots_of(const KernelSpec& spec, const Pass& pass);

}  // namespace kiln
