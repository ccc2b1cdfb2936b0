// Turns a node into primitives. An operator without a lowering runs through ATen.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace c10 {
struct IValue;
}

namespace kiln {

class Lowerer;
class Value;
struct Group;
struct LoweringContext;
struct Pointwise;
enum class Refusal : uint8_t;

// The compiler's part of an operator's entry.
struct Lowering {
  bool (*lower)(Lowerer&) = nullptr;  // false: this case is left to ATen
  const Pointwise* pointwise = nullptr;
  // For an operator that only moves elements: computes the result's element in the current piece.
  // Returns an empty value if it cannot.
  Value (*element)(Lowerer&) = nullptr;
  // A scalar argument whose value selects an algorithm, as 2 does in `x ** 2`.
  int baked_arg = -1;
  std::span<const double> baked_cases;

  int baked_case(const c10::IValue& scalar) const;  // -1 if it is none of them
};

bool is_lowerable(DType dtype);
// An int or a list of them, or nothing for None.
Dims dims_argument(const c10::IValue& value);

// Appends the node's pieces, unless it refuses.
Refusal lower_node(const LoweringContext& context, int32_t node, std::vector<Group>& pieces);

}  // namespace kiln
