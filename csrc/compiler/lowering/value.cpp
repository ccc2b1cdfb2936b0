#include "compiler/lowering/value.h"

#include <bit>

namespace kiln {

DType math_dtype(DType dtype) {
  return dtype == DType::Half || dtype == DType::BFloat16 ? DType::Float : dtype;
}

Value::Value(Group& group, const Instr& instr)
    : group_(&group), id_(static_cast<int16_t>(group.body.size())) {
  group.body.push_back(instr);
}

Value Value::to(DType dtype) const {
  const Instr instr = group_->body[id_];
  if (instr.dtype == dtype) return *this;
  if (instr.prim == Prim::Cast && instr.dtype == math_dtype(dtype) &&
      group_->body[instr.operands[0]].dtype == dtype) {
    // Widening and narrowing again changes nothing.
    Value narrow = *this;
    narrow.id_ = instr.operands[0];
    return narrow;
  }
  // As in c10, every conversion from or to bfloat16 or float16 passes through float.
  const bool is_half_float = math_dtype(instr.dtype) != instr.dtype || math_dtype(dtype) != dtype;
  const bool takes_two_steps =
      is_half_float && instr.dtype != DType::Float && dtype != DType::Float;
  return (takes_two_steps ? apply(Prim::Cast, DType::Float) : *this).apply(Prim::Cast, dtype);
}

Value Value::constant(double number) const { return make_constant(*group_, dtype(), number); }

Value Value::apply(Prim prim, DType dtype, Value second, Value third) const {
  return {*group_, {.prim = prim, .dtype = dtype, .operands = {id_, second.id_, third.id_}}};
}

Value make_constant(Group& group, DType dtype, double number) {
  const int64_t bits =
      c10::isFloatingType(dtype) ? std::bit_cast<int64_t>(number) : static_cast<int64_t>(number);
  return {group, {.prim = Prim::Constant, .dtype = dtype, .immediate = bits}};
}

Value arithmetic(Prim prim, const Term& left, const Term& right) {
  const Value first = left.beside(right);
  const Value second = right.beside(left);
  TORCH_INTERNAL_ASSERT(first.dtype() == second.dtype());
  return first.apply(prim, first.dtype(), second);
}

Value compare(Prim prim, const Term& left, const Term& right) {
  const Value first = left.beside(right);
  const Value second = right.beside(left);
  TORCH_INTERNAL_ASSERT(first.dtype() == second.dtype());
  return first.apply(prim, DType::Bool, second);
}

Value select(Value condition, const Term& if_true, const Term& if_false) {
  const Value chosen = if_true.beside(if_false);
  const Value other = if_false.beside(if_true);
  TORCH_INTERNAL_ASSERT(condition.dtype() == DType::Bool && chosen.dtype() == other.dtype());
  return condition.apply(Prim::Select, chosen.dtype(), chosen, other);
}

Value mul_add(Value left, Value right, Value addend) {
  if (!left.is_floating()) return left * right + addend;
  return left.apply(Prim::MulAdd, left.dtype(), right, addend);
}

}  // namespace kiln
