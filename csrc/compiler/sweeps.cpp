#include "compiler/sweeps.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

std::vector<Variation> find_variation(const KernelSpec& spec) {
  std::vector<Variation> variation;
  for (const Instr& instr : spec.body) {
    Variation bits = kUniform;
    for (const int operand : instr.operands) {
      if (operand >= 0) bits |= variation[operand];
    }
    if (uses_access(instr.prim)) {
      const AccessPattern& access = spec.accesses[instr.immediate];
      bits |= kPerRow;
      if (access.spans_reduced) bits |= kAlongReduced;
      if (access.inner != InnerStride::Broadcast) bits |= kAlongInner;
    }
    if (is_reduction(instr.prim)) {
      bits = spec.kind == LoopKind::Columns ? kPerRow | kAlongInner : kPerRow;
    }
    if (is_scan(instr.prim)) bits = kEverywhere;
    variation.push_back(bits);
  }
  return variation;
}

void assign_to_passes(const KernelSpec& spec, Sweeps& sweeps) {
  const std::vector<int> before = passes_before(spec.body);
  const auto pass = [&](size_t index) -> Pass& {
    sweeps.passes.resize(std::max(sweeps.passes.size(), index + 1));
    return sweeps.passes[index];
  };
  InstrIds effects;
  for (int id = 0; std::cmp_less(id, spec.body.size()); ++id) {
    const Prim prim = spec.body[id].prim;
    if (is_scan(prim)) sweeps.scans.push_back(id);
    if (is_reduction(prim)) pass(before[id] - 1).reductions.push_back(id);
    if (!writes(prim) && prim != Prim::Check) continue;
    if (spec.kind == LoopKind::Pointwise || (sweeps.variation[id] & kAlongReduced) != 0) {
      pass(before[id]);
      effects.push_back(id);
    } else {
      sweeps.row_effects.push_back(id);
    }
  }
  if (!effects.empty()) sweeps.passes.back().effects = std::move(effects);
}

}  // namespace

DType accumulator_dtype(const Instr& reduction) {
  if (reduction.dtype == DType::Float && reduction.prim == Prim::ReduceSum) return DType::Double;
  const bool is_short = item_bytes(reduction.dtype) < 4;
  return is_short ? DType::Int : reduction.dtype;
}

InstrIds roots_of(const KernelSpec& spec, const Pass& pass) {
  InstrIds roots = pass.effects;
  for (const int id : pass.reductions) roots.push_back(spec.body[id].operands[0]);
  return roots;
}

Sweeps find_sweeps(const KernelSpec& spec) {
  Sweeps sweeps{find_variation(spec)};
  assign_to_passes(spec, sweeps);
  return sweeps;
}

}  // namespace kiln
