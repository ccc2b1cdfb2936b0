// How lowering and fusion read whatever may differ between two runs of one graph: sizes, strides,
// offsets, and the arguments that are sizes. They must read those nowhere else.
#pragma once

#include <map>
#include <vector>

#include "compiler/quantity.h"
#include "compiler/size_pattern.h"

namespace kiln {

class Trace;

// The place in a trace that an input of the formulas comes from.
struct Reading {
  enum class Of : uint8_t { Number, Offset, ArgumentLength, ArgumentElement };

  Of of;
  uint32_t index;  // a position of the pattern, an operand, or a value of the bindings
  uint32_t element = 0;

  int64_t from(const Trace& trace) const;
  auto operator<=>(const Reading&) const = default;
};

class Measures {
 public:
  // Gives constants, for a plan that is not to be reused.
  explicit Measures(const Trace& trace) : trace_(trace) {}
  // Gives what varies as inputs of `formulas`, and appends their places to `readings`.
  Measures(const Trace& trace, const SizePattern& pattern, Formulas& formulas,
           std::vector<Reading>& readings);

  Quantities sizes(const Operand& operand) const {
    return numbers(operand.first_dim, operand.rank);
  }
  Quantities strides(const Operand& operand) const {
    return numbers(operand.first_dim + operand.rank, operand.rank);
  }
  bool has_elements(const Operand& operand) const;
  Quantity bytes(int32_t buffer) const;
  Quantity byte_offset(int32_t operand);
  // Of an argument that is an int, a list of them, or None.
  size_t length(const Arg& arg);
  Quantity element(const Arg& arg, size_t element);

 private:
  Quantity number(size_t position, int64_t value) const {
    const int32_t variable = pattern_ == nullptr ? -1 : pattern_->variable_at(position);
    return variable < 0 ? value : variables_[variable];
  }
  Quantities numbers(size_t first, size_t count) const;
  Quantity read(const Reading& reading, bool may_vary);

  const Trace& trace_;
  const SizePattern* pattern_ = nullptr;
  Formulas* formulas_ = nullptr;
  std::vector<Reading>* readings_ = nullptr;
  std::vector<Quantity> variables_;
  std::map<Reading, Quantity> inputs_;
};

}  // namespace kiln
