// Work that runs as one loop nest: a piece of a lowered node, or several pieces fused.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "compiler/ir.h"
#include "compiler/routine.h"

namespace kiln {

// A view of a buffer, with one stride for each dimension of its group.
struct Access {
  Prim prim = Prim::Load;  // Load, Gather, Index, Product or Store
  DType dtype = DType::Long;
  int32_t buffer = -1;   // none for an Index or a Product
  int32_t operand = -1;  // whose offset in the bindings it starts from
  int64_t extra_bytes = 0;
  Dims strides;
  int16_t instr = -1;
};

// A run-time scalar, passed as a double or an int64.
struct Param {
  int32_t value = -1;  // in the bindings; if none, `bits` holds what follows from the sizes
  bool is_double = false;
  int64_t bits = 0;
};

struct Group {
  Dims sizes;
  DimMask reduced = 0;
  // Each access and parameter belongs to one instruction. Loads see memory as it was before the
  // group ran.
  std::vector<Access> accesses;
  std::vector<Param> params;
  std::vector<Instr> body;
  c10::SmallVector<int32_t, 4> nodes;
  // A product that feeds the body, or another routine, beside which the body is empty.
  std::shared_ptr<const Routine> routine;

  bool is_total = false;  // it reduces a whole tensor, whatever the sizes
  bool can_fail = false;
  bool overwrites = false;  // a store replaces earlier contents

  bool spans_reduced(const Access& access) const;
  bool stands_alone() const { return routine && !routine->is_product(); }
  std::span<const Array> arrays() const;
  const Access& product() const;
};

// Drops dimensions of size 1, orders the rest as memory does (outermost first), and joins
// neighbours that every access walks as one.
void simplify_loops(Group& group);

// Whether the reduced dimensions fit the two loops that a kernel has for them.
bool fits_loop_nest(const Group& group);

// Whether each loop runs over a product's rows or over its columns, or can be cut in two that do.
// `strides` are those of its access.
bool separates_columns(IntArrayRef sizes, IntArrayRef strides, int64_t columns);

// Removes the stores whose access has lost its buffer, and all that nothing needs.
void remove_dead_code(Group& group);

}  // namespace kiln
