#include "compiler/loop_nest.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace kiln {
namespace {

using Field = Blanks::Field;

// The group's dimension for each loop; kAbsent runs once.
using LoopOrder = c10::SmallVector<int, 6>;
constexpr int kAbsent = -1;

LoopKind choose_kind(const Group& group) {
  if (group.reduced == 0) return LoopKind::Pointwise;
  if (!has_dim(group.reduced, group.sizes.size() - 1)) return LoopKind::Columns;
  if (!group.is_full_reduction || std::ranges::any_of(group.body, is_scan, &Instr::prim))
    return LoopKind::Rows;

  const std::vector<int> passes = passes_before(group.body);
  const bool stores_in_later_pass = std::ranges::any_of(group.accesses, [&](const Access& access) {
    return access.prim == Prim::Store && group.spans_reduced(access) && passes[access.instr] > 0;
  });
  return std::ranges::max(passes) == 1 && !stores_in_later_pass ? LoopKind::FullReduction
                                                                : LoopKind::Rows;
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
    pad_front(loops, 3);
  } else if (kind == LoopKind::Columns) {
    loops.insert(loops.end() - 1, reduced.begin(), reduced.end());
  } else {
    pad_front(loops, 1);
    loops.append(reduced);
  }
  return loops;
}

// Splits the loop that runs over both the rows and the columns of the group's matmul.
void separate_columns(Group& group) {
  const Quantity columns = group.handwritten->columns;
  for (size_t dim = 0; dim < group.sizes.size(); ++dim) {
    const Quantity stride = group.matmul().strides[dim];
    if (stride >= columns || stride * group.sizes[dim] <= columns) continue;
    const Quantity inner = columns / stride;
    group.sizes.insert(group.sizes.begin() + dim, group.sizes[dim] / inner);
    group.sizes[dim + 1] = inner;
    for (Access& access : group.accesses) {
      access.strides.insert(access.strides.begin() + dim, access.strides[dim] * inner);
    }
    return;
  }
}

// The matmul's own order, but with the rows innermost if they are so in memory.
LoopOrder order_matmul_loops(Group& group, Geometry& geometry) {
  separate_columns(group);
  const Access& matmul = group.matmul();
  const Quantity width = group.handwritten->columns;
  LoopOrder outer;
  LoopOrder inner;
  for (int dim = 0; std::cmp_less(dim, group.sizes.size()); ++dim) {
    (matmul.strides[dim] >= width ? outer : inner).push_back(dim);
  }
  geometry.has_rows_inside = !group.sizes.empty() && matmul.strides.back() >= width;
  if (geometry.has_rows_inside) std::swap(outer, inner);
  for (LoopOrder* loops : {&outer, &inner}) {
    std::ranges::sort(*loops, std::greater<>(), [&](int dim) { return matmul.strides[dim]; });
    pad_front(*loops, 1);
  }
  geometry.outer_dims = outer.size();
  geometry.matmul_access = &matmul - group.accesses.data();
  outer.append(inner);
  return outer;
}

// Finds each store that could reuse a load's memory, because both have the same strides. A kernel
// that can fail has none, since its inputs must survive the failure.
void find_overlays(const Group& group, Step& step) {
  if (group.can_fail) return;
  const auto is_sole_use = [&](const Access& access) {
    return access.extra_bytes == 0 &&
           std::ranges::count(step.addresses, access.buffer, &Address::buffer) == 1;
  };
  for (const Access& store : group.accesses) {
    if (store.prim != Prim::Store || !is_sole_use(store)) continue;
    for (const Access& load : group.accesses) {
      if (load.prim == Prim::Load && load.dtype == store.dtype && load.strides == store.strides &&
          is_sole_use(load)) {
        step.overlays.push_back({load.buffer, store.buffer});
      }
    }
  }
}

// A column kernel computes values that all rows share only once. In a matmul's epilogue that pays
// off if they include a square root or the like, as in batch norm.
void share_across_rows(const Group& group, std::span<const int> outer_loops, KernelSpec& spec) {
  const auto moves = [&](const Access& access) {
    return std::ranges::any_of(outer_loops,
                               [&](int dim) { return dim == kAbsent || access.strides[dim] != 0; });
  };
  c10::SmallVector<bool, 64> is_shared;
  for (const Instr& instr : group.body) {
    is_shared.push_back(!(uses_access(instr.prim) && moves(group.accesses[instr.immediate])) &&
                        std::ranges::all_of(instr.operands, [&](int operand) {
                          return operand < 0 || is_shared[operand];
                        }));
    if (is_shared.back() && (instr.prim == Prim::Sqrt || is_costly(instr.prim)))
      spec.kind = LoopKind::Columns;
  }
  if (spec.kind != LoopKind::Columns) return;
  for (size_t access = 0; access < group.accesses.size(); ++access) {
    spec.accesses[access].spans_reduced = moves(group.accesses[access]);
  }
}

InnerStride classify(const Access& access, int inner) {
  // A single element uses the same code as a dense tensor, and a matmul's block is always dense.
  if (inner == kAbsent || access.prim == Prim::Matmul || access.strides[inner] == 1)
    return InnerStride::Unit;
  return access.strides[inner] == 0 ? InnerStride::Broadcast : InnerStride::Other;
}

void write_geometry(const Group& group, const LoopOrder& loops, Geometry& geometry,
                    Blanks& blanks) {
  geometry.strides.reserve(loops.size() * group.accesses.size());
  for (const int dim : loops) {
    const Quantity size = dim == kAbsent ? 1 : group.sizes[dim];
    geometry.sizes.push_back(blanks.note(size, Field::LoopSize, geometry.sizes.size()));
    for (const Access& access : group.accesses) {
      const int64_t unit = access.prim == Prim::Index ? 1 : item_bytes(access.dtype);
      const Quantity stride = dim == kAbsent ? 0 : access.strides[dim] * unit;
      geometry.strides.push_back(blanks.note(stride, Field::LoopStride, geometry.strides.size()));
    }
  }
}

void write_bindings(const Group& group, Step& step, Blanks& blanks) {
  const auto add_address = [&](const auto& view, bool is_written) {
    const int64_t bytes = blanks.note(view.extra_bytes, Field::AddressBytes, step.addresses.size());
    step.addresses.push_back({view.buffer, view.operand, bytes, is_written});
  };
  step.addresses.reserve(group.accesses.size() + group.arrays().size());
  for (const Access& access : group.accesses) add_address(access, writes(access.prim));
  for (const ArrayDraft& array : group.arrays()) add_address(array, array.is_written);
  step.params.reserve(group.params.size());
  for (const auto& [value, is_double, bits] : group.params) {
    step.params.push_back(
        {value, is_double, blanks.note(bits, Field::ParamBits, step.params.size())});
  }
}

std::shared_ptr<const Handwritten> finish_handwritten(const HandwrittenDraft& draft,
                                                      Blanks& blanks) {
  auto handwritten = std::make_shared<Handwritten>(
      Handwritten{.kind = draft.kind,
                  .dtype = draft.dtype,
                  .columns = blanks.note(draft.columns, Field::Columns),
                  .window = draft.window,
                  .groups = draft.groups,
                  .channel_run = draft.channel_run,
                  .is_causal = draft.is_causal,
                  .sampling = draft.sampling});
  for (size_t axis = 0; axis < draft.positions.size(); ++axis) {
    handwritten->window.positions[axis] = blanks.note(draft.positions[axis], Field::Position, axis);
  }
  handwritten->arrays.resize(draft.arrays.size());
  for (size_t at = 0; at < draft.arrays.size(); ++at) {
    const auto& [buffer, operand, extra_bytes, is_written, sizes, strides, dtype, cast_node] =
        draft.arrays[at];
    Array& array = handwritten->arrays[at];
    array.dtype = dtype;
    array.cast_node = cast_node;
    array.address = {buffer, operand, blanks.note(extra_bytes, Field::ArrayBytes, 0, at),
                     is_written};
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      array.sizes.push_back(blanks.note(sizes[dim], Field::ArraySize, dim, at));
      array.strides.push_back(blanks.note(strides[dim], Field::ArrayStride, dim, at));
    }
  }
  return handwritten;
}

}  // namespace

KernelSpec make_loop_nest(Group group, Step& step, Blanks& blanks) {
  KernelSpec spec;
  spec.kind = choose_kind(group);
  const bool has_matmul = group.handwritten && group.handwritten->is_matmul();
  const LoopOrder loops =
      has_matmul ? order_matmul_loops(group, step.geometry) : order_loops(group, spec.kind);

  write_geometry(group, loops, step.geometry, blanks);
  write_bindings(group, step, blanks);
  spec.accesses.reserve(group.accesses.size());
  for (const Access& access : group.accesses) {
    spec.accesses.push_back({classify(access, loops.back()), group.spans_reduced(access)});
  }
  find_overlays(group, step);
  if (has_matmul) {
    if (!group.can_fail) share_across_rows(group, {loops.data(), step.geometry.outer_dims}, spec);
    group.body[group.matmul().instr].prim = Prim::Load;
  }
  if (group.handwritten) step.handwritten = finish_handwritten(*group.handwritten, blanks);
  std::ranges::sort(group.nodes);
  step.nodes = std::move(group.nodes);
  step.inlined = std::move(group.inlined);
  spec.body = std::move(group.body);
  return spec;
}

}  // namespace kiln
