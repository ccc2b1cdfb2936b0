// The ABI between the launcher and generated kernels.
//
// A kernel has free loops, whose positions (slots) are independent, and two reduced loops. A group
// of threads takes each slot, and its members share the reduced steps. The inner loop counts
// vectors, and is a reduced loop in a kernel over rows, and a free one otherwise.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "compiler/ir.h"

namespace kiln::cuda {

inline constexpr const char* kKernelSymbol = "kiln_kernel";
inline constexpr int64_t kWarpThreads = 32;
// With more, a thread would have too few registers for the largest kernels.
inline constexpr int64_t kMaxBlockThreads = 256;
inline constexpr int64_t kMaxVectorBytes = 16;
inline constexpr size_t kMaxFreeLoops = 6;

// n / size = high(2n * multiplier) >> shift
struct Divisor {
  int64_t size = 1;
  uint64_t multiplier = 0;
  int64_t shift = 0;
};

// A kernel has one argument: this, the accesses' addresses, the parameters, and the strides.
struct Header {
  int64_t failure = 0;  // the address of the failure word
  int64_t ticket = 0;   // what a failed check leaves there

  int64_t slots = 1;
  int64_t free_loop_count = 0;
  std::array<Divisor, kMaxFreeLoops> free_loops{};  // the fastest first
  int64_t steps = 1;
  Divisor minor;  // the inner of the reduced loops

  // A vector's lanes are neighbours if every plain access is aligned for that. Otherwise they are a
  // line's number of vectors apart, so that neighbouring threads still access neighbours.
  int64_t is_vectorized = 0;
  int64_t inner = 1;  // in elements
  int64_t vector_step = 1;
  int64_t lane_step = 1;

  // Where a thread's number in its group, and its slot's in the block, are in its thread index.
  int64_t member_shift = 0;
  int64_t member_bits = 0;
  int64_t slot_shift = 0;
  int64_t slot_bits = 0;

  // If blocks share a slot, there is one launch for each pass, and one more for the results. The
  // grid's y splits the steps, and a launch folds the earlier passes' partial results.
  int64_t only_pass = -1;
  int64_t splits = 1;
  int64_t steps_per_split = 1;
  int64_t partials = 0;  // the address of words [reduction][split][slot][lane]
};

// Where things are in the argument, in words.
struct ArgumentLayout {
  explicit ArgumentLayout(const KernelSpec& spec) : accesses(spec.accesses.size()) {
    for (const Instr& instr : spec.body) {
      if (instr.prim == Prim::Param) params = std::max<size_t>(params, instr.immediate + 1);
    }
  }

  // The rows of strides: the free loops, the two reduced loops, and the inner loop's elements.
  static constexpr size_t kMajorRow = kMaxFreeLoops;
  static constexpr size_t kMinorRow = kMaxFreeLoops + 1;
  static constexpr size_t kInnerRow = kMaxFreeLoops + 2;

  static size_t address(size_t access) { return sizeof(Header) / sizeof(int64_t) + access; }
  size_t param(size_t index) const { return address(accesses) + index; }
  // After the accesses' strides, a row has that of the inner loop's vector.
  size_t row_words() const { return accesses + 1; }
  size_t stride(size_t row, size_t access) const {
    return param(params) + row * row_words() + access;
  }
  size_t words() const { return stride(kInnerRow + 1, 0); }

  size_t accesses;
  size_t params = 0;
};

inline bool reduces_inner_loop(LoopKind kind) {
  return kind == LoopKind::Rows || kind == LoopKind::FullReduction;
}

// Whether a vector instruction can do it.
inline bool is_dense(const KernelSpec& spec, const Instr& instr) {
  return (instr.prim == Prim::Load || instr.prim == Prim::Store) &&
         spec.accesses[instr.immediate].inner == InnerStride::Unit;
}

// The elements in a vector: enough for full-width accesses, unless the code would grow too large.
inline int64_t lanes_of(const KernelSpec& spec) {
  constexpr size_t kCopyInstrs = 2;
  constexpr size_t kFewInstrs = 96;
  int64_t widest = 1;
  for (const Instr& instr : spec.body) {
    if (uses_access(instr.prim) && spec.accesses[instr.immediate].inner != InnerStride::Broadcast)
      widest = std::max(widest, item_bytes(instr.dtype));
  }
  if (widest > 2 || spec.body.size() > kFewInstrs) return 4;
  return widest == 1 && spec.body.size() <= kCopyInstrs ? 16 : 8;
}

}  // namespace kiln::cuda
