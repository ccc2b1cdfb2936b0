#include "compiler/group.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace kiln {
namespace {

// The first access that moves along both dimensions decides, and stores take precedence over loads.
bool belongs_outside(const Group& group, size_t dim, size_t other) {
  for (const bool stores : {true, false}) {
    for (const Access& access : group.accesses) {
      if (access.prim == Prim::Index || writes(access.prim) != stores) continue;
      const Quantity stride = access.strides[dim];
      const Quantity other_stride = access.strides[other];
      if (stride != 0 && other_stride != 0 && stride != other_stride) return stride > other_stride;
    }
  }
  return false;
}

bool only_repeats_checks(const Group& group, size_t dim) {
  return group.can_fail && group.reduced == 0 && !group.handwritten &&
         std::ranges::all_of(group.accesses, [&](const Access& access) {
           return !writes(access.prim) && access.strides[dim] == 0;
         });
}

bool can_join(const Group& group, size_t outer, size_t inner) {
  return has_dim(group.reduced, outer) == has_dim(group.reduced, inner) &&
         std::ranges::all_of(group.accesses, [&](const Access& access) {
           return access.strides[outer] == access.strides[inner] * group.sizes[inner];
         });
}

// Accesses and parameters are in the order of their instructions, so they can be compacted in
// place.
template <typename T>
int64_t keep(std::vector<T>& items, int64_t index, int64_t& kept_count) {
  TORCH_INTERNAL_ASSERT(index >= kept_count);
  if (index != kept_count) items[kept_count] = std::move(items[index]);
  return kept_count++;
}

c10::SmallVector<bool, 128> find_live(const Group& group) {
  c10::SmallVector<bool, 128> live(group.body.size(), false);
  for (size_t id = group.body.size(); id-- > 0;) {
    const Instr& instr = group.body[id];
    if (writes(instr.prim)) live[id] = group.accesses[instr.immediate].buffer >= 0;
    if (instr.prim == Prim::Check) live[id] = true;
    if (!live[id]) continue;
    for (const int operand : instr.operands) {
      if (operand >= 0) live[operand] = true;
    }
  }
  return live;
}

}  // namespace

bool Group::spans_reduced(const Access& access) const {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (has_dim(reduced, dim) && access.strides[dim] != 0) return true;
  }
  return false;
}

std::span<const ArrayDraft> Group::arrays() const {
  return handwritten ? std::span(handwritten->arrays) : std::span<const ArrayDraft>();
}

const Access& Group::matmul() const {
  return *std::ranges::find(accesses, Prim::Matmul, &Access::prim);
}

const Access* Group::scatter() const {
  const auto found = std::ranges::find_if(accesses, is_scatter, &Access::prim);
  return found == accesses.end() ? nullptr : &*found;
}

void simplify_loops(Group& group) {
  // An insertion sort, because the order is only partial.
  c10::SmallVector<size_t, 6> order;
  for (size_t dim = 0; dim < group.sizes.size(); ++dim) {
    if (group.sizes[dim] == 1 || only_repeats_checks(group, dim)) continue;
    order.push_back(dim);
    for (size_t at = order.size() - 1; at > 0 && belongs_outside(group, dim, order[at - 1]); --at) {
      std::swap(order[at], order[at - 1]);
    }
  }

  c10::SmallVector<size_t, 6> innermost;  // of each run of joined dimensions
  Quantities sizes;
  DimMask reduced = 0;
  for (const size_t dim : order) {
    if (!innermost.empty() && can_join(group, innermost.back(), dim)) {
      innermost.back() = dim;
      sizes.back() *= group.sizes[dim];
      continue;
    }
    if (has_dim(group.reduced, dim)) reduced |= dim_bit(sizes.size());
    innermost.push_back(dim);
    sizes.push_back(group.sizes[dim]);
  }
  if (innermost.size() == group.sizes.size() && std::ranges::is_sorted(innermost)) return;
  for (Access& access : group.accesses) {
    Quantities strides;
    for (const size_t dim : innermost) strides.push_back(access.strides[dim]);
    access.strides = std::move(strides);
  }
  group.sizes = std::move(sizes);
  group.reduced = reduced;
}

bool fits_loop_nest(const Group& group) {
  const Access* scatter = group.scatter();
  return std::popcount(group.reduced) <= 2 &&
         (scatter == nullptr || std::ranges::count(scatter->strides, Quantity(0)) <= 1);
}

bool separates_columns(const Quantities& sizes, const Quantities& strides, Quantity columns) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const Quantity span = sizes[dim] * strides[dim];
    if (strides[dim] < columns && span > columns)
      return columns % strides[dim] == 0 && span % columns == 0;
  }
  return true;
}

void remove_dead_code(Group& group) {
  if (group.stands_alone()) return;
  const c10::SmallVector<bool, 128> live = find_live(group);

  int64_t access_count = 0;
  int64_t param_count = 0;
  c10::SmallVector<int16_t, 128> renamed(group.body.size());
  int16_t count = 0;
  for (size_t id = 0; id < group.body.size(); ++id) {
    if (!live[id]) continue;
    Instr instr = group.body[id];
    for (int16_t& operand : instr.operands) {
      if (operand >= 0) operand = renamed[operand];
    }
    if (uses_access(instr.prim)) {
      instr.immediate = keep(group.accesses, instr.immediate, access_count);
      group.accesses[instr.immediate].instr = count;
    } else if (instr.prim == Prim::Param) {
      instr.immediate = keep(group.params, instr.immediate, param_count);
    }
    renamed[id] = count;
    group.body[count++] = instr;
  }
  group.body.resize(count);
  group.accesses.resize(access_count);
  group.params.resize(param_count);
  if (group.handwritten && std::ranges::count(group.accesses, Prim::Matmul, &Access::prim) == 0)
    group.handwritten = nullptr;
}

}  // namespace kiln
