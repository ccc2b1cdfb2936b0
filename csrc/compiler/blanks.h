// The numbers in a plan that depend on varying sizes, each with its formula.
#pragma once

#include <span>
#include <vector>

#include "compiler/plan.h"
#include "compiler/quantity.h"

namespace kiln {

class Blanks {
 public:
  enum class Field : uint8_t {
    OffsetDifference,
    // Of a step.
    LoopSize,
    LoopStride,
    AddressBytes,
    ParamBits,
    // Of a step's hand-written kernel.
    Columns,
    Position,
    ArrayBytes,
    ArraySize,
    ArrayStride,
  };

  // The fields that are noted next are this step's.
  void begin_step(int32_t step) { step_ = step; }
  // Returns the value, which the caller must put at that index of the field.
  int64_t note(Quantity quantity, Field field, size_t index = 0, size_t array = 0) {
    if (quantity.formula_ != nullptr) {
      add({field, static_cast<uint8_t>(array), step_, static_cast<int32_t>(index),
           quantity.formula_->index});
    }
    return quantity.value_;
  }

  // `plan` is a copy of the one that was noted. Hand-written kernels are copied before they change.
  void fill(std::span<const int64_t> values, Plan& plan) const;

 private:
  struct Blank {
    Field field;
    uint8_t array;
    int32_t step;
    int32_t index;
    int32_t formula;
  };

  void add(const Blank& blank);
  static int64_t& find(const Blank& blank, Plan& plan, Handwritten* handwritten);

  std::vector<Blank> blanks_;
  std::vector<int32_t> handwritten_steps_;  // those that have blanks
  int32_t step_ = -1;
};

// Gives these steps copies of their hand-written kernels, side by side in one block, and returns
// the copies.
std::span<Handwritten> copy_handwritten(std::span<const int32_t> steps, Plan& plan);

}  // namespace kiln
