// Work that runs as one loop nest: a piece of a lowered node, or several pieces fused.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "compiler/handwritten.h"
#include "compiler/ir.h"
#include "compiler/quantity.h"

namespace kiln {

// A view of a buffer, with one stride for each dimension of its group.
struct Access {
  Prim prim = Prim::Load;  // one that uses an access
  DType dtype = DType::Long;
  int32_t buffer = -1;   // none for an Index or a Matmul
  int32_t operand = -1;  // whose offset in the bindings it starts from
  Quantity extra_bytes;
  Quantities strides;
  int16_t instr = -1;
};

// A plan's Param, Array and Handwritten, while their numbers are still quantities.
struct ParamDraft {
  int32_t value = -1;
  bool is_double = false;
  Quantity bits;
};

struct ArrayDraft {
  int32_t buffer = -1;
  int32_t operand = -1;
  Quantity extra_bytes;
  bool is_written = false;
  Quantities sizes;
  Quantities strides;
  DType dtype = DType::Undefined;
  int32_t cast_node = -1;

  explicit operator bool() const { return buffer >= 0; }
};

struct HandwrittenDraft {
  Handwritten::Kind kind = Handwritten::Kind::Matrices;
  DType dtype = DType::Float;
  std::vector<ArrayDraft> arrays;
  Quantity columns;
  std::array<Quantity, 2> positions;  // in place of the window's
  Window window;
  int64_t groups = 1;
  int64_t channel_run = 0;
  bool is_causal = false;
  Sampling sampling = Sampling::Window;

  bool is_matmul() const { return Handwritten::is_matmul_kind(kind); }
};

struct Group {
  Quantities sizes;
  DimMask reduced = 0;
  // Each access and parameter belongs to one instruction. Loads see memory as it was before the
  // group ran.
  std::vector<Access> accesses;
  std::vector<ParamDraft> params;
  std::vector<Instr> body;
  c10::SmallVector<int32_t, 4> nodes;
  c10::SmallVector<int32_t, 2> inlined;  // nodes
  // A matmul that feeds the body, or another hand-written kernel, in which case the body is empty.
  std::unique_ptr<const HandwrittenDraft> handwritten;

  bool is_full_reduction = false;  // it reduces a whole tensor, whatever the sizes
  bool can_fail = false;
  bool follows_checks = false;  // it relies on indices that earlier pieces check
  bool overwrites = false;      // a store replaces earlier contents

  bool spans_reduced(const Access& access) const;
  bool stands_alone() const { return handwritten && !handwritten->is_matmul(); }
  std::span<const ArrayDraft> arrays() const;
  const Access& matmul() const;
  const Access* scatter() const;  // null if it has none
};

// Drops dimensions of size 1, orders the rest as memory does (outermost first), and coalesces
// neighbours that are contiguous in every access.
void simplify_loops(Group& group);

// Whether the reduced dimensions fit the two loops that a kernel has for them, and the elements
// that a scatter combines lie along one, which keeps them in eager's order.
bool fits_loop_nest(const Group& group);

// Whether each loop runs over either a matmul's rows or its columns, or can be split into two loops
// that do. `strides` are those of the matmul's access.
bool separates_columns(const Quantities& sizes, const Quantities& strides, Quantity columns);

// Removes the stores whose access has lost its buffer, and all unused instructions.
void remove_dead_code(Group& group);

}  // namespace kiln
