#include "cpu/schedule.h"

#include <algorithm>
#include <utility>

namespace kiln::cpu {
namespace {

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

Schedule make_schedule(const KernelSpec& spec) {
  Schedule schedule{find_sweeps(spec)};
  schedule.takes_row_lanes = takes_row_lanes(spec);
  schedule.slots.assign(spec.body.size(), -1);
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
