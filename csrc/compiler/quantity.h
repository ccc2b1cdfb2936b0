// The planner's integer type for sizes, strides and offsets. If it depends on sizes that vary
// between runs it also has a formula, and each comparison of it becomes a condition. Sizes that
// meet the same conditions would take the planner down the same path.
#pragma once

#include <concepts>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "graph/layout.h"

namespace kiln {

class Formulas;

struct Formula {
  enum class Op : uint8_t { Input, Constant, Add, Sub, Mul, Div, Rem, Equal, Less };

  Op op;
  int32_t index;
  // Earlier formulas. `left` numbers an Input.
  int32_t left;
  int32_t right;
  int64_t value;  // at the sizes that were planned
  Formulas* owner;
};

// It never converts to a plain integer silently, so no decision can go unrecorded.
class Quantity {
 public:
  Quantity() = default;
  Quantity(std::integral auto value) : value_(static_cast<int64_t>(value)) {}

  // Specializes the plan on this value.
  int64_t fixed() const {
    if (formula_ != nullptr) record(Op::Equal, *this, value_, 1);
    return value_;
  }

  friend Quantity operator+(Quantity a, Quantity b) {
    return derive(Op::Add, a, b, a.value_ + b.value_);
  }
  friend Quantity operator-(Quantity a, Quantity b) {
    return derive(Op::Sub, a, b, a.value_ - b.value_);
  }
  friend Quantity operator*(Quantity a, Quantity b) {
    return derive(Op::Mul, a, b, a.value_ * b.value_);
  }
  friend Quantity operator/(Quantity a, Quantity b) {
    return derive(Op::Div, a, b, a.value_ / b.value_);
  }
  friend Quantity operator%(Quantity a, Quantity b) {
    return derive(Op::Rem, a, b, a.value_ % b.value_);
  }
  Quantity& operator+=(Quantity other) { return *this = *this + other; }
  Quantity& operator*=(Quantity other) { return *this = *this * other; }

  friend bool operator==(Quantity a, Quantity b) {
    return decide(Op::Equal, a, b, a.value_ == b.value_);
  }
  friend bool operator<(Quantity a, Quantity b) {
    return decide(Op::Less, a, b, a.value_ < b.value_);
  }
  friend bool operator>(Quantity a, Quantity b) { return b < a; }
  friend bool operator<=(Quantity a, Quantity b) { return !(b < a); }
  friend bool operator>=(Quantity a, Quantity b) { return !(a < b); }

 private:
  friend class Blanks;
  friend class Formulas;
  using Op = Formula::Op;

  static Quantity derive(Op op, Quantity left, Quantity right, int64_t value) {
    if (left.formula_ == nullptr && right.formula_ == nullptr) return value;
    return record(op, left, right, value);
  }
  static bool decide(Op op, Quantity left, Quantity right, bool holds) {
    if (left.formula_ != right.formula_) record(op, left, right, int{holds});
    return holds;
  }
  static Quantity record(Op op, Quantity left, Quantity right, int64_t value);

  int64_t value_ = 0;
  const Formula* formula_ = nullptr;
};

using Quantities = c10::SmallVector<Quantity, 5>;

// As their namesakes in graph/layout.h.
inline Quantity divide_up(Quantity value, Quantity divisor) {
  return (value + divisor - 1) / divisor;
}
Quantity element_count(const Quantities& sizes);
Quantities row_major_strides(const Quantities& sizes);
Quantities channels_last_strides(const Quantities& sizes);

// The arithmetic and the comparisons of one planning, in their order and each only once.
class Formulas {
 public:
  Formulas() = default;
  // Quantities point into it.
  Formulas(const Formulas&) = delete;
  Formulas& operator=(const Formulas&) = delete;

  // Inputs are numbered in the order of these calls.
  Quantity input(int64_t value);
  size_t size() const { return formulas_.size(); }

  // Each formula's value, or nothing if a comparison has a different outcome than it had in
  // planning.
  std::optional<std::vector<int64_t>> evaluate(std::span<const int64_t> inputs) const;

 private:
  friend class Quantity;
  using Op = Formula::Op;

  Quantity add(Op op, int32_t left, int32_t right, int64_t value);
  const Formula*& slot_of(const Formula& wanted);
  int32_t index_of(Quantity quantity);

  std::deque<Formula> formulas_;
  // Open addressing, at most half full: nearly every operation of a planning looks here.
  std::vector<const Formula*> slots_ = std::vector<const Formula*>(64);
  int32_t input_count_ = 0;
};

}  // namespace kiln
