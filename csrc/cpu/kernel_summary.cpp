#include "cpu/kernel_summary.h"

#include <algorithm>

#include "cpu/schedule.h"

namespace kiln::cpu {
namespace {

// In instructions.
constexpr int64_t kAccessCost = 8;
constexpr int64_t kCostlyInstr = 20;
constexpr int64_t kDivisionCost = 10;
constexpr int64_t kLoopCost = 10;
constexpr int64_t kMaskedStoreCost = 12;
constexpr int64_t kScanStepCost = 6;
constexpr int64_t kAcrossLanesCost = 15;

int64_t cost_of(const Instr& instr) {
  int64_t cost = 1;
  if (instr.prim == Prim::Div || instr.prim == Prim::Sqrt) cost = kDivisionCost;
  if (is_costly(instr.prim)) cost = (instr.prim == Prim::Pow ? 4 : 1) * kCostlyInstr;
  return item_bytes(instr.dtype) == 8 ? 2 * cost : cost;
}

void add_inner_access(Costs& costs, const AccessSummary& access, Isa isa) {
  if (!access.is_plain()) return;
  const int64_t by_lane = 2 * int64_t{float_lanes(isa)};
  if (access.inner == InnerStride::Other) costs.lane_by_lane += by_lane;
  if (access.inner == InnerStride::Other ||
      !has_masked_access(isa, static_cast<int>(access.item_bytes))) {
    costs.tail += kLoopCost + 2 * by_lane;
  } else if (access.prim == Prim::Store && isa == Isa::Avx2) {
    costs.tail += kMaskedStoreCost * access.item_bytes / 4;
  }
}

void add_loop_costs(Costs& costs, LoopKind kind, const Pass& pass, bool is_last, int64_t accesses) {
  costs.line += kLoopCost + 2 * accesses;
  costs.element += 2 + 4 * std::ssize(pass.reductions);
  // A column's accumulator is read back from memory, which short lines have to wait for.
  if (kind == LoopKind::Columns && !pass.reductions.empty()) costs.line += kLoopCost;
  // The next pass has to wait for these steps, but the next row does not.
  if (kind == LoopKind::Rows)
    costs.across_lanes += kAcrossLanesCost * (is_last ? 1 : 2) * std::ssize(pass.reductions);
}

Costs estimate_costs(const KernelSpec& spec, const Schedule& schedule,
                     const std::vector<AccessSummary>& accesses, Isa isa) {
  const auto is_outside = [&](int id) {
    const Variation inside = spec.kind == LoopKind::Columns ? kAlongReduced : kAlongInner;
    return (schedule.variation[id] & inside) == 0;
  };
  Costs costs;
  std::vector<bool> is_stashed(spec.body.size());
  for (const Pass& pass : schedule.passes) {
    add_loop_costs(costs, spec.kind, pass, &pass == &schedule.passes.back(), std::ssize(accesses));
    const auto is_known = [&](int id) { return is_stashed[id] || is_outside(id); };
    for (const int id : needed_by(spec, roots_of(spec, pass), is_known)) {
      const Instr& instr = spec.body[id];
      costs.element += cost_of(instr);
      if (is_scan(instr.prim) && spec.kind == LoopKind::Rows) {
        costs.lane_by_lane += kScanStepCost * float_lanes(isa);
      }
      if (uses_access(instr.prim)) add_inner_access(costs, accesses[instr.immediate], isa);
    }
    for (const int id : pass.stashed) is_stashed[id] = true;
  }
  for (int id = 0; id < std::ssize(spec.body); ++id) {
    if (is_outside(id) && schedule.variation[id] != kUniform) costs.row += cost_of(spec.body[id]);
  }
  return costs;
}

std::vector<TotalSlot> find_total_slots(const KernelSpec& spec, const Schedule& schedule) {
  std::vector<TotalSlot> slots;
  if (spec.kind != LoopKind::Columns) return slots;
  for (int64_t pass = 0; pass < std::ssize(schedule.passes); ++pass) {
    for (const int id : schedule.passes[pass].reductions) {
      const int64_t bytes = item_bytes(accumulator_dtype(spec.body[id]));
      slots.push_back({schedule.slots[id], pass, bytes});
      slots.push_back({schedule.slots[id] + 1, pass, bytes});
    }
  }
  return slots;
}

}  // namespace

KernelSummary summarize(const KernelSpec& spec, Isa isa) {
  const Schedule schedule = make_schedule(spec);
  std::vector<AccessSummary> accesses(spec.accesses.size());
  for (const Instr& instr : spec.body) {
    if (!uses_access(instr.prim)) continue;
    accesses[instr.immediate] = {instr.prim, spec.accesses[instr.immediate].inner,
                                 item_bytes(instr.dtype)};
  }
  for (const Pass& pass : schedule.passes) {
    for (const int id : needed_by(spec, roots_of(spec, pass), [](int) { return false; })) {
      if (uses_access(spec.body[id].prim)) accesses[spec.body[id].immediate].is_in_pass = true;
    }
  }
  return {.kind = spec.kind,
          .isa = isa,
          .lanes = float_lanes(isa),
          .accesses = accesses,
          .work = std::ssize(spec.body) + kAccessCost * std::ssize(accesses) +
                  kCostlyInstr * std::ranges::count_if(spec.body, is_costly, &Instr::prim),
          .reduction_count = std::ranges::count_if(spec.body, is_reduction, &Instr::prim),
          .slot_count = schedule.slot_count,
          .pass_count = std::ssize(schedule.passes),
          .takes_row_lanes = schedule.takes_row_lanes,
          .only_reduces = schedule.passes.size() == 1 && schedule.passes[0].effects.empty(),
          .scans = !schedule.scans.empty(),
          .costs = estimate_costs(spec, schedule, accesses, isa),
          .total_slots = find_total_slots(spec, schedule)};
}

}  // namespace kiln::cpu
