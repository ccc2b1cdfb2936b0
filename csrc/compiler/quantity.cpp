#include "compiler/quantity.h"

#include <algorithm>
#include <bit>

namespace kiln {

Quantity Quantity::record(Op op, Quantity left, Quantity right, int64_t value) {
  const bool commutes = op == Op::Add || op == Op::Mul || op == Op::Equal;
  if (commutes && left.formula_ == nullptr) std::swap(left, right);
  if (right.formula_ == nullptr) {
    if (right.value_ == 0 && (op == Op::Add || op == Op::Sub)) return left;
    if (right.value_ == 1 && (op == Op::Mul || op == Op::Div)) return left;
    if (right.value_ == 0 && op == Op::Mul) return 0;
  }
  Formulas& formulas = *(left.formula_ != nullptr ? left : right).formula_->owner;
  const int32_t first = formulas.index_of(left);
  return formulas.add(op, first, formulas.index_of(right), value);
}

Quantity element_count(const Quantities& sizes) {
  Quantity count = 1;
  for (const Quantity size : sizes) count *= size;
  return count;
}

Quantities row_major_strides(const Quantities& sizes) {
  Quantities strides(sizes.size());
  Quantity stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<Quantity>(sizes[dim], 1);
  }
  return strides;
}

Quantities channels_last_strides(const Quantities& sizes) {
  if (sizes.size() == 3) return {sizes[1] * sizes[2], 1, sizes[1]};
  return {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]};
}

Quantity Formulas::input(int64_t value) { return add(Op::Input, input_count_++, 0, value); }

int32_t Formulas::index_of(Quantity quantity) {
  if (quantity.formula_ == nullptr) quantity = add(Op::Constant, 0, 0, quantity.value_);
  return quantity.formula_->index;
}

const Formula*& Formulas::slot_of(const Formula& wanted) {
  const auto operands_of = [](const Formula& formula) -> uint64_t {
    return formula.op == Op::Constant ? formula.value
                                      : (int64_t{formula.left} << 32U) + formula.right;
  };
  const uint64_t operands = operands_of(wanted);
  const uint64_t hash = (operands * 16 + static_cast<uint64_t>(wanted.op)) * 0x9E3779B97F4A7C15U;
  for (size_t at = hash >> (std::countl_zero(slots_.size()) + 1);;
       at = (at + 1) & (slots_.size() - 1)) {
    const Formula*& slot = slots_[at];
    if (slot == nullptr || (slot->op == wanted.op && operands_of(*slot) == operands)) return slot;
  }
}

Quantity Formulas::add(Op op, int32_t left, int32_t right, int64_t value) {
  Formula wanted{op, 0, left, right, value, this};
  const Formula* formula = slot_of(wanted);
  if (formula == nullptr) {
    if (2 * formulas_.size() >= slots_.size()) {
      slots_.assign(2 * slots_.size(), nullptr);
      for (const Formula& known : formulas_) slot_of(known) = &known;
    }
    wanted.index = static_cast<int32_t>(formulas_.size());
    formula = slot_of(wanted) = &formulas_.emplace_back(wanted);
  }
  Quantity quantity = value;
  quantity.formula_ = formula;
  return quantity;
}

// Up to the first comparison that fails, this computes only what planning would, so it cannot
// divide by zero unless planning does.
std::optional<std::vector<int64_t>> Formulas::evaluate(std::span<const int64_t> inputs) const {
  std::vector<int64_t> values(formulas_.size());
  const auto value_of = [&](const Formula& formula) -> int64_t {
    const auto [op, index, left, right, planned, owner] = formula;
    switch (op) {
      case Op::Input:
        return inputs[left];
      case Op::Constant:
        break;
      case Op::Add:
        return values[left] + values[right];
      case Op::Sub:
        return values[left] - values[right];
      case Op::Mul:
        return values[left] * values[right];
      case Op::Div:
        return values[left] / values[right];
      case Op::Rem:
        return values[left] % values[right];
      case Op::Equal:
        return int{values[left] == values[right]};
      case Op::Less:
        return int{values[left] < values[right]};
    }
    return planned;
  };
  for (const Formula& formula : formulas_) {
    values[formula.index] = value_of(formula);
    if (formula.op >= Op::Equal && values[formula.index] != formula.value) return std::nullopt;
  }
  return values;
}

}  // namespace kiln
