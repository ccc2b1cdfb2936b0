#include "compiler/merge.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <utility>

namespace kiln {
namespace {

// Costs are counted in elementary functions. The limit leaves room for a cross-entropy.
constexpr int kPowCost = 3;
constexpr int kMaxCostPerRow = 2;

// How a dimension of the merged loops steps through one group: `factor` steps of its `dim`.
struct Part {
  int dim = -1;  // none: the group does not vary along it
  Quantity factor;
};
using Parts = c10::SmallVector<Part, 6>;

// Loops that refine both groups'. Outermost first.
struct Alignment {
  Quantities sizes;
  DimMask reduced = 0;
  Parts early;
  Parts late;
};

Quantities restride(const Access& access, const Parts& parts) {
  Quantities strides;
  for (const Part& part : parts) {
    strides.push_back(part.dim < 0 ? 0 : access.strides[part.dim] * part.factor);
  }
  return strides;
}

// Walks the dimensions that an access moves along, from its smallest stride up.
class Walk {
 public:
  Walk(const Group& group, const Access& link) : group_(group), link_(link) {
    for (int dim = 0; std::cmp_less(dim, group.sizes.size()); ++dim) {
      if (link.strides[dim] == 0) {
        unvisited_ |= dim_bit(dim);
      } else {
        dims_.push_back(dim);
      }
    }
    std::ranges::sort(dims_, std::greater<>(), [&](int dim) { return link.strides[dim]; });
  }

  bool done() const { return dims_.empty(); }
  DimMask unvisited() const { return unvisited_; }
  Part part() const { return {dims_.back(), factor_}; }
  Quantity stride() const { return link_.strides[dims_.back()] * factor_; }
  Quantity remaining() const { return group_.sizes[dims_.back()] / factor_; }

  void advance(Quantity size) {
    factor_ *= size;
    if (remaining() > 1) return;
    dims_.pop_back();
    factor_ = 1;
  }

 private:
  const Group& group_;
  const Access& link_;
  c10::SmallVector<int, 6> dims_;
  DimMask unvisited_ = 0;
  Quantity factor_ = 1;
};

DimMask reduced_parts(const Group& group, const Parts& parts) {
  DimMask mask = 0;
  for (size_t dim = 0; dim < parts.size(); ++dim) {
    if (parts[dim].dim >= 0 && has_dim(group.reduced, parts[dim].dim)) mask |= dim_bit(dim);
  }
  return mask;
}

// The two links access the same elements, which pairs up the dimensions that they move along. Only
// strides decide, so sizes that are equal by accident have no effect. A link may be invariant along
// its group's reduced dimensions if the other group has none. That other group then runs once for
// each row.
std::optional<Alignment> align(const Group& early, const Access& early_link, const Group& late,
                               const Access& late_link) {
  Walk first(early, early_link);
  Walk second(late, late_link);
  const auto fits_once_per_row = [](const Walk& rows, const Group& of_rows, const Walk& other,
                                    const Group& of_other) {
    return rows.unvisited() == 0 ||
           (rows.unvisited() == of_rows.reduced && other.unvisited() == 0 && of_other.reduced == 0);
  };
  if (!fits_once_per_row(first, early, second, late) ||
      !fits_once_per_row(second, late, first, early)) {
    return std::nullopt;
  }

  Alignment loops;
  const auto add_outermost = [&](Quantity size, Part in_early, Part in_late) {
    loops.sizes.insert(loops.sizes.begin(), size);
    loops.early.insert(loops.early.begin(), in_early);
    loops.late.insert(loops.late.begin(), in_late);
  };
  for (int dim = kMaxMaskedRank; (first.unvisited() | second.unvisited()) != 0 && dim-- > 0;) {
    if (has_dim(first.unvisited(), dim)) add_outermost(early.sizes[dim], {dim, 1}, {});
    if (has_dim(second.unvisited(), dim)) add_outermost(late.sizes[dim], {}, {dim, 1});
  }
  while (!first.done() && !second.done()) {
    if (first.stride() != second.stride()) return std::nullopt;
    const Quantity size = std::min(first.remaining(), second.remaining());
    if (first.remaining() % size != 0 || second.remaining() % size != 0) return std::nullopt;
    add_outermost(size, first.part(), second.part());
    first.advance(size);
    second.advance(size);
  }
  if (!first.done() || !second.done()) return std::nullopt;

  const DimMask early_reduced = reduced_parts(early, loops.early);
  const DimMask late_reduced = reduced_parts(late, loops.late);
  if (early_reduced != 0 && late_reduced != 0 && early_reduced != late_reduced) return std::nullopt;
  loops.reduced = early_reduced | late_reduced;
  if (std::popcount(loops.reduced) > 2) return std::nullopt;
  // A second pass would prevent threads from sharing the first.
  if (early.is_full_reduction && early.reduced != 0 && !late.sizes.empty()) return std::nullopt;
  return loops;
}

// If a scan's dimension were split into two loops, they might be reordered.
bool keeps_scan_ordered(const Group& group, const Alignment& loops) {
  return std::popcount(loops.reduced) == 1 ||
         std::ranges::none_of(group.body, is_scan, &Instr::prim);
}

// The elementary functions that a group would compute once for each row of the merged loops.
int cost_per_row(const Group& group, const Parts& parts, DimMask reduced) {
  const auto spans_reduced = [&](const Access& access) {
    for (size_t dim = 0; dim < parts.size(); ++dim) {
      if (has_dim(reduced, dim) && parts[dim].dim >= 0 && access.strides[parts[dim].dim] != 0)
        return true;
    }
    return false;
  };
  int cost = 0;
  c10::SmallVector<bool, 64> is_per_row;
  for (const Instr& instr : group.body) {
    const bool moves = is_scan(instr.prim) ||
                       (uses_access(instr.prim) && spans_reduced(group.accesses[instr.immediate]));
    const auto stands = [&](int operand) { return operand < 0 || is_per_row[operand]; };
    is_per_row.push_back(is_reduction(instr.prim) ||
                         (!moves && std::ranges::all_of(instr.operands, stands)));
    if (is_per_row.back() && is_costly(instr.prim)) cost += instr.prim == Prim::Pow ? kPowCost : 1;
  }
  return cost;
}

// A per-row value is computed redundantly in every lane, whereas a separate kernel would give each
// lane its own row. A target can do that for short rows too, but not in a kernel that gathers.
bool wastes_lanes(const Group& early, const Group& late, const Alignment& loops) {
  const auto has_rows = [](const Group& group) {
    return group.reduced != 0 && !group.is_full_reduction &&
           has_dim(group.reduced, group.sizes.size() - 1);
  };
  const auto gathers = [](const Group& group) {
    return std::ranges::count(group.accesses, Prim::Gather, &Access::prim) > 0;
  };
  if (!(has_rows(early) || has_rows(late)) || !(gathers(early) || gathers(late))) return false;
  return cost_per_row(early, loops.early, loops.reduced) +
             cost_per_row(late, loops.late, loops.reduced) >
         kMaxCostPerRow;
}

// Gathered rows are mostly short, as an attention head's features are. What `other` computes once
// for each is then most of the work, and storing it costs little.
bool slows_gathered_rows(const Group& rows, const Group& other, const Parts& parts,
                         DimMask reduced) {
  const auto gathers_rows = [&](const Access& access) {
    return access.prim == Prim::Gather && rows.spans_reduced(access);
  };
  const auto is_slow = [](Prim prim) {
    return prim == Prim::Gather || prim == Prim::Div || prim == Prim::Sqrt || is_costly(prim);
  };
  for (size_t dim = 0; dim < parts.size(); ++dim) {
    if (has_dim(reduced, dim) && parts[dim].dim >= 0) return false;
  }
  return !rows.is_full_reduction && std::ranges::any_of(rows.accesses, gathers_rows) &&
         std::ranges::any_of(other.body, is_slow, &Instr::prim);
}

// Conflicting accesses are the same view, so a later store replaces an earlier one.
void cancel_replaced_stores(std::span<Access> earlier, const Group& late) {
  for (const Access& store : late.accesses) {
    if (store.prim != Prim::Store) continue;
    for (Access& access : earlier) {
      if (access.prim == Prim::Store && access.buffer == store.buffer) access.buffer = -1;
    }
  }
}

bool is_affine(const Access& access) {
  return access.prim != Prim::Gather && !is_scatter(access.prim);
}

bool conflict(const Access& left, const Access& right) {
  return left.buffer >= 0 && left.buffer == right.buffer &&
         (writes(left.prim) || writes(right.prim));
}

// A matmul produces its result block by block, and reads its operands until the last block.
bool hinders_matmul(const Group& matmul, const Group& other) {
  if (!matmul.handwritten) return false;
  // A filter's gradient is not produced in memory order, so only a plain store can follow it.
  const Handwritten::Kind kind = matmul.handwritten->kind;
  return kind == Handwritten::Kind::FilterGradient || kind == Handwritten::Kind::NarrowGradient ||
         kind == Handwritten::Kind::DepthwiseGradient || other.handwritten || other.reduced != 0 ||
         std::ranges::any_of(other.accesses, [&](const Access& access) {
           return access.prim == Prim::Store &&
                  std::ranges::any_of(matmul.arrays(), [&](const ArrayDraft& array) {
                    return array.buffer == access.buffer;
                  });
         });
}

// A scatter's kernel is pointwise, and fusion must not reorder its colliding stores.
bool keeps_scatter_ordered(const Group& early, const Group& late, const Alignment& loops) {
  const Access* scatter = late.scatter();
  return scatter == nullptr ||
         (!early.handwritten && loops.reduced == 0 &&
          std::ranges::count(restride(*scatter, loops.late), Quantity(0)) <= 1);
}

bool keeps_matmul_whole(const Group& group, const Quantities& sizes, const Parts& parts) {
  return !group.handwritten ||
         separates_columns(sizes, restride(group.matmul(), parts), group.handwritten->columns);
}

}  // namespace

bool Merger::start_together(const Access& left, const Access& right) const {
  return left.buffer >= 0 && left.buffer == right.buffer && left.dtype == right.dtype &&
         is_affine(left) && is_affine(right) &&
         measures_.byte_offset(left.operand) + left.extra_bytes ==
             measures_.byte_offset(right.operand) + right.extra_bytes;
}

void Merger::rely_on(const Access& left, const Access& right) {
  if (graph_.operands[left.operand].is_whole && graph_.operands[right.operand].is_whole) return;
  reliances_.push_back({left.operand, right.operand, right.extra_bytes - left.extra_bytes});
}

void Merger::rely_on_offset(int32_t operand, int32_t whole_operand) {
  reliances_.push_back({operand, whole_operand, measures_.byte_offset(operand)});
}

std::vector<OffsetCheck> Merger::offset_checks(Blanks& blanks) const {
  std::vector<OffsetCheck> offset_checks;
  offset_checks.reserve(reliances_.size());
  for (const auto& [left, right, difference] : reliances_) {
    offset_checks.push_back(
        {left, right,
         blanks.note(difference, Blanks::Field::OffsetDifference, offset_checks.size())});
  }
  return offset_checks;
}

Refusal Merger::merge(Group& early, Group& late) {
  if (early.accesses.size() + late.accesses.size() > traits_.max_accesses ||
      early.body.size() + late.body.size() > traits_.max_instrs) {
    return Refusal::TooLarge;
  }
  if ((early.can_fail || late.can_fail) && (early.overwrites || late.overwrites)) {
    return Refusal::FailureInPlace;
  }
  if (hinders_matmul(early, late) || hinders_matmul(late, early)) return Refusal::Matmul;
  Refusal refusal = Refusal::Overlap;
  for (const Access& late_link : late.accesses) {
    for (const Access& early_link : early.accesses) {
      if (!start_together(early_link, late_link)) continue;
      refusal = merge_through(early, late, early_link, late_link);
      if (refusal == Refusal::None) return refusal;
    }
  }
  return refusal;
}

Refusal Merger::merge_through(Group& early, Group& late, const Access& early_link,
                              const Access& late_link) {
  const std::optional<Alignment> loops = align(early, early_link, late, late_link);
  if (!loops || !keeps_scatter_ordered(early, late, *loops) ||
      !keeps_matmul_whole(early, loops->sizes, loops->early) ||
      !keeps_matmul_whole(late, loops->sizes, loops->late)) {
    return Refusal::Loops;
  }
  if (!keeps_scan_ordered(early, *loops) || !keeps_scan_ordered(late, *loops))
    return Refusal::Loops;
  if (wastes_lanes(early, late, *loops) ||
      slows_gathered_rows(early, late, loops->late, loops->reduced) ||
      slows_gathered_rows(late, early, loops->early, loops->reduced))
    return Refusal::CostPerRow;

  const size_t reliance_count = reliances_.size();
  for (const Access& second : late.accesses) {
    for (const Access& first : early.accesses) {
      if (!conflict(first, second)) continue;
      if (!start_together(first, second) ||
          restride(first, loops->early) != restride(second, loops->late)) {
        reliances_.resize(reliance_count);
        return Refusal::Overlap;
      }
      rely_on(first, second);
    }
  }

  for (Access& access : early.accesses) access.strides = restride(access, loops->early);
  for (Access& access : late.accesses) access.strides = restride(access, loops->late);
  early.sizes = loops->sizes;
  early.reduced = loops->reduced;
  append(early, late);
  remove_dead_code(early);
  simplify_loops(early);
  return Refusal::None;
}

// Among the first accesses of `early`, the one whose value `load` would see. Stores take
// precedence.
const Access* Merger::source_of(const Group& early, size_t access_count, const Access& load) const {
  const Access* source = nullptr;
  for (const Access& access : std::span(early.accesses).first(access_count)) {
    if (!start_together(access, load) || access.strides != load.strides) continue;
    if (source == nullptr || access.prim == Prim::Store) source = &access;
  }
  return source;
}

void Merger::append(Group& early, Group& late) {
  const size_t access_count = early.accesses.size();
  c10::SmallVector<int16_t, 64> renamed;
  for (Instr instr : late.body) {
    const auto id = static_cast<int16_t>(early.body.size());
    if (instr.prim == Prim::Load) {
      const Access& load = late.accesses[instr.immediate];
      if (const Access* source = source_of(early, access_count, load)) {
        const bool is_stored = source->prim == Prim::Store;
        if (!is_stored) rely_on(*source, load);
        renamed.push_back(is_stored ? early.body[source->instr].operands[0] : source->instr);
        continue;
      }
    }
    for (int16_t& operand : instr.operands) {
      if (operand >= 0) operand = renamed[operand];
    }
    if (uses_access(instr.prim)) {
      early.accesses.push_back(late.accesses[instr.immediate]);
      early.accesses.back().instr = id;
      instr.immediate = static_cast<int64_t>(early.accesses.size()) - 1;
    } else if (instr.prim == Prim::Param) {
      early.params.push_back(late.params[instr.immediate]);
      instr.immediate = static_cast<int64_t>(early.params.size()) - 1;
    }
    early.body.push_back(instr);
    renamed.push_back(id);
  }

  cancel_replaced_stores(std::span(early.accesses).first(access_count), late);
  early.nodes.append(late.nodes);
  early.inlined.append(late.inlined);
  if (late.handwritten) early.handwritten = std::move(late.handwritten);
  early.is_full_reduction |= late.is_full_reduction;
  early.can_fail |= late.can_fail;
  early.overwrites |= late.overwrites;
}

}  // namespace kiln
