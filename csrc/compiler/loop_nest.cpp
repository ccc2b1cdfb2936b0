#include "compiler/loop_nest.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

// The group's dimension for each loop; kAbsent runs once.
using LoopOrder = c10::SmallVector<int, 6>;
constexpr int kAbsent = -1;

LoopKind choose_kind(const Group& group) {
  if (group.reduced == 0) return LoopKind::Pointwise;
  if (!has_dim(group.reduced, group.sizes.size() - 1)) return LoopKind::Columns;
  if (!group.is_total) return LoopKind::Rows;

  const std::vector<int> passes = passes_before(group.body);
  const bool stores_in_later_pass = std::ranges::any_of(group.accesses, [&](const Access& access) {
    return access.prim == Prim::Store && group.spans_reduced(access) && passes[access.instr] > 0;
  });
  return std::ranges::max(passes) == 1 && !stores_in_later_pass ? LoopKind::Total : LoopKind::Rows;
}

void pad_front(LoopOrder& loops, size_t count) {
  if (loops.size() < count) loops.insert(loops.begin(), count - loops.size(), kAbsent);
}

LoopOrder order_loops(const Group& group, LoopKind kind) {
  LoopOrder loops;
  LoopOrder reduced;
  for (int dim = 0; std::cmp_less(dim, group.sizes.size()); ++dim) {
    (has_dim(group.reduced, dim) ? reduced : loops).push_back(dim);
  }
  pad_front(reduced, 2);
  if (kind == LoopKind::Pointwise) {
    pad_front(loops, 2);
    loops.insert(loops.end() - 1, kAbsent);
  } else if (kind == LoopKind::Columns) {
    loops.insert(loops.end() - 1, reduced.begin(), reduced.end());
  } else {
    pad_front(loops, 1);
    loops.append(reduced);
  }
  return loops;
}

InnerStride classify(const Access& access, int inner) {
  // A single element runs on the same code as a dense tensor.
  if (inner == kAbsent || access.strides[inner] == 1) return InnerStride::Unit;
  return access.strides[inner] == 0 ? InnerStride::Broadcast : InnerStride::Other;
}

}  // namespace

KernelSpec make_loop_nest(Group group, Step& step) {
  KernelSpec spec;
  spec.kind = choose_kind(group);
  const LoopOrder loops = order_loops(group, spec.kind);

  step.geometry.strides.reserve(loops.size() * group.accesses.size());
  for (const int dim : loops) {
    step.geometry.sizes.push_back(dim == kAbsent ? 1 : group.sizes[dim]);
    for (const Access& access : group.accesses) {
      const int64_t unit = access.prim == Prim::Index ? 1 : item_bytes(access.dtype);
      step.geometry.strides.push_back(dim == kAbsent ? 0 : access.strides[dim] * unit);
    }
  }
  spec.accesses.reserve(group.accesses.size());
  step.addresses.reserve(group.accesses.size());
  for (const Access& access : group.accesses) {
    spec.accesses.push_back({classify(access, loops.back()), group.spans_reduced(access)});
    step.addresses.push_back({access.buffer, access.operand, access.extra_bytes});
  }
  std::ranges::sort(group.nodes);
  step.nodes = std::move(group.nodes);
  step.params = std::move(group.params);
  spec.body = std::move(group.body);
  return spec;
}

}  // namespace kiln
