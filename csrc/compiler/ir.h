// The primitives that operators are lowered to, and the description of a kernel made of them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace kiln {

enum class Prim : uint8_t {
  // `immediate` names an access.
  Load,
  // A load, offset by its operand's number of elements. A second operand promises that neighbouring
  // lanes mostly read neighbouring elements, and the result is unspecified where it is false.
  Gather,
  Index,   // the access's current element offset
  Matmul,  // the matmul's element at that row-major offset; a kernel sees a Load
  Store,
  // A store, offset by its second operand's number of elements. Colliding stores happen in loop
  // order, and all but plain Scatter combine their value with the one in memory.
  Scatter,
  ScatterAdd,
  ScatterMul,
  ScatterMin,
  ScatterMax,
  // `immediate` names a parameter, or holds the bits of a double or an int64.
  Param,
  Constant,
  Check,  // fails the launch where its operand is false
  Cast,
  Add,
  Sub,
  Mul,
  Div,  // on integers it truncates and, like Rem, never traps
  Rem,
  MulAdd,  // one rounding where the CPU can
  Neg,
  Abs,
  Min,  // Min and Max return NaN if either operand is NaN
  Max,
  CopySign,
  Sqrt,
  Floor,
  Ceil,
  Trunc,
  Round,
  Exp,
  Expm1,
  Log,
  Log1p,
  Tanh,
  Erf,
  NormalCdf,  // (1 + erf(x / sqrt(2))) / 2, with a small absolute error
  Sin,
  Cos,
  Pow,
  Random,  // uniform in [0, 1) from an element index and a stream; `immediate` numbers the draw
  Eq,
  Ne,
  Lt,
  Le,
  And,
  Or,
  Xor,
  Not,
  Select,
  // Inclusive scans along the kernel's reduced dimension, of which it must have only one.
  ScanSum,
  ScanProd,
  // Over the kernel's reduced dimensions.
  ReduceSum,
  ReduceProd,
  ReduceMin,
  ReduceMax,
};

inline bool uses_access(Prim prim) { return prim <= Prim::ScatterMax; }
inline bool writes(Prim prim) { return prim >= Prim::Store && uses_access(prim); }
inline bool is_scatter(Prim prim) { return prim >= Prim::Scatter && uses_access(prim); }
inline bool is_reduction(Prim prim) { return prim >= Prim::ReduceSum; }
inline bool is_scan(Prim prim) { return prim == Prim::ScanSum || prim == Prim::ScanProd; }
// Worth keeping in memory rather than computing twice.
inline bool is_costly(Prim prim) { return prim >= Prim::Exp && prim <= Prim::Random; }

// Arithmetic is never done in Half or BFloat16: those only pass through loads, stores and casts.
struct Instr {
  Prim prim = Prim::Constant;
  DType dtype = DType::Undefined;
  std::array<int16_t, 3> operands{-1, -1, -1};  // earlier instructions
  int64_t immediate = 0;

  bool operator==(const Instr&) const = default;
};

// Every kernel is a nest of three loops (outer, middle, inner), vectorized along the inner one.
enum class LoopKind : uint8_t {
  Pointwise,      // nothing is reduced
  Rows,           // the middle and inner loops are reduced
  Columns,        // the outer and middle loops are reduced
  FullReduction,  // one row with one pass, which threads can share
};

enum class InnerStride : uint8_t { Unit, Broadcast, Other };

struct AccessPattern {
  InnerStride inner = InnerStride::Unit;
  bool spans_reduced = false;  // it moves along a reduced dimension

  bool operator==(const AccessPattern&) const = default;
};

// All that machine code depends on. It holds no size, stride or scalar value.
struct KernelSpec {
  LoopKind kind = LoopKind::Pointwise;
  std::vector<AccessPattern> accesses;
  std::vector<Instr> body;

  bool operator==(const KernelSpec&) const = default;
};

void write_key(const KernelSpec& spec, Key& key);
std::string describe(const KernelSpec& spec);

// For each instruction, the number of passes over the reduced dimensions that must precede it.
std::vector<int> passes_before(const std::vector<Instr>& body);

}  // namespace kiln
