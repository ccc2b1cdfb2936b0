#include "cpu/schedule.h"

#include <algorithm>
#include <utility>

namespace kiln::cpu {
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

void assign_to_passes(const KernelSpec& spec, Schedule& schedule) {
  const std::vector<int> before = passes_before(spec.body);
  const auto pass = [&](size_t index) -> Pass& {
    schedule.passes.resize(std::max(schedule.passes.size(), index + 1));
    return schedule.passes[index];
  };
  InstrIds effects;
  for (int id = 0; std::cmp_less(id, spec.body.size()); ++id) {
    const Prim prim = spec.body[id].prim;
    if (is_scan(prim)) schedule.scans.push_back(id);
    if (is_reduction(prim)) pass(before[id] - 1).reductions.push_back(id);
    if (!writes(prim) && prim != Prim::Check) continue;
    if (spec.kind == LoopKind::Pointwise || (schedule.variation[id] & kAlongReduced) != 0) {
      pass(before[id]);
      effects.push_back(id);
    } else {
      schedule.row_effects.push_back(id);
    }
  }
  if (!effects.empty()) schedule.passes.back().effects = std::move(effects);
}

void stash_costly_values(const KernelSpec& spec, Schedule& schedule) {
  std::vector<int> first_pass(spec.body.size(), -1);
  for (int pass = 0; std::cmp_less(pass, schedule.passes.size()); ++pass) {
    const auto is_stashable = [&](int id) {
      return first_pass[id] >= 0 && is_costly(spec.body[id].prim) &&
             (schedule.variation[id] & kAlongInner) != 0;
    };
    const auto stash_if_seen = [&](int id) {
      if (!is_stashable(id)) return false;
      if (schedule.slots[id] < 0) {
        schedule.slots[id] = schedule.slot_count++;
        schedule.passes[first_pass[id]].stashed.push_back(id);
      }
      return true;
    };
    for (const int id : needed_by(spec, roots_of(spec, schedule.passes[pass]), stash_if_seen)) {
      if (first_pass[id] < 0) first_pass[id] = pass;
    }
  }
}

// What is computed for a column, and used for each of its elements.
void stash_column_values(const KernelSpec& spec, Schedule& schedule) {
  const auto is_of_column = [&](int id) {
    return (schedule.variation[id] & (kAlongReduced | kAlongInner)) == kAlongInner;
  };
  for (Pass& pass : schedule.passes) {
    needed_by(spec, roots_of(spec, pass), [&](int id) {
      if (!is_of_column(id)) return false;
      if (schedule.slots[id] < 0 && !uses_access(spec.body[id].prim) &&
          spec.body[id].prim != Prim::Check) {
        schedule.slots[id] = schedule.slot_count++;
        pass.stashed.push_back(id);
      }
      return true;
    });
  }
}

// The launcher must know which elements a kernel touches, to copy them. A spare lane repeats a
// row's elements but not its index, which a check might reject.
bool takes_row_lanes(const KernelSpec& spec) {
  const auto has = [&](Prim prim) { return std::ranges::count(spec.body, prim, &Instr::prim) > 0; };
  const bool computes_addresses = std::ranges::any_of(spec.body, [](const Instr& instr) {
    return uses_access(instr.prim) && instr.prim != Prim::Load && instr.prim != Prim::Store &&
           instr.prim != Prim::Index;
  });
  return spec.kind != LoopKind::FullReduction && !computes_addresses &&
         !(has(Prim::Index) && has(Prim::Check));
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

Schedule make_schedule(const KernelSpec& spec) {
  Schedule schedule;
  schedule.variation = find_variation(spec);
  schedule.takes_row_lanes = takes_row_lanes(spec);
  schedule.slots.assign(spec.body.size(), -1);
  assign_to_passes(spec, schedule);
  if (spec.kind != LoopKind::Columns) {
    stash_costly_values(spec, schedule);
    return schedule;
  }
  for (const Pass& pass : schedule.passes) {
    for (const int id : pass.reductions) {
      schedule.slots[id] = schedule.slot_count;
      schedule.slot_count += 2;
    }
  }
  for (const int id : schedule.scans) schedule.slots[id] = schedule.slot_count++;
  stash_column_values(spec, schedule);
  return schedule;
}

}  // namespace kiln::cpu
