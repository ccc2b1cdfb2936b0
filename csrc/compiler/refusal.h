// Why a node is left to ATen, or why a group did not join the one that it depends on.
#pragma once

#include <cstdint>

namespace kiln {

enum class Refusal : uint8_t {
  None,
  // Of a node.
  FusionOff,
  NoLowering,
  Dtype,           // complex or exotic, or with a lazy conjugate or negation
  OrderDependent,  // it writes a view that overlaps another of its operands
  Empty,
  Arguments,   // its lowering does not cover this call
  LeftToAten,  // the target relies on ATen for this kind of work
  // Of a merge.
  TooLarge,        // the kernel would pass the cap on its size
  FailureInPlace,  // a check could fail after a store had replaced earlier contents
  Loops,           // no shared view lines the loops up, or they reduce different dimensions
  Overlap,         // one writes a buffer that the other sees through a different view
  Matmul,          // a matmul takes one pointwise epilogue, which must not write its operands
  CostPerRow,      // costly work for each row would take a whole vector
  TooFar,          // its inputs would stay alive across too many matmuls or ATen calls
};

}  // namespace kiln
