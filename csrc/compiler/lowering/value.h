// Expressions that append primitives to a group, so that a lowering reads as its formula.
#pragma once

#include "compiler/group.h"

namespace kiln {

// The dtype in which eager does arithmetic on tensors of `dtype`.
DType math_dtype(DType dtype);

class Value {
 public:
  Value() = default;
  // Appends `instr` to the group.
  Value(Group& group, const Instr& instr);

  // An empty value stands for an absent argument, or for a case that is not lowered.
  explicit operator bool() const { return group_ != nullptr; }
  int16_t id() const { return id_; }
  DType dtype() const { return group_->body[id_].dtype; }
  bool is_floating() const { return c10::isFloatingType(dtype()); }

  Value to(DType dtype) const;
  // As if stored in a tensor of `dtype` and loaded for arithmetic.
  Value rounded_to(DType dtype) const { return to(dtype).to(math_dtype(dtype)); }
  // A constant of this value's dtype.
  Value constant(double number) const;
  Value apply(Prim prim, DType dtype) const { return apply(prim, dtype, {}, {}); }
  Value apply(Prim prim, DType dtype, Value second) const { return apply(prim, dtype, second, {}); }
  Value apply(Prim prim, DType dtype, Value second, Value third) const;

 private:
  Group* group_ = nullptr;
  int16_t id_ = -1;
};

Value make_constant(Group& group, DType dtype, double number);

// A value, or a literal that takes the dtype of the value that it is combined with.
class Term {
 public:
  Term(Value value) : value_(value) {}
  Term(double literal) : literal_(literal) {}

  Value beside(const Term& other) const {
    return value_ ? value_ : other.value_.constant(literal_);
  }

 private:
  Value value_;
  double literal_ = 0;
};

Value arithmetic(Prim prim, const Term& left, const Term& right);
Value compare(Prim prim, const Term& left, const Term& right);
Value select(Value condition, const Term& if_true, const Term& if_false);
Value mul_add(Value left, Value right, Value addend);

inline Value unary(Prim prim, Value x) { return x.apply(prim, x.dtype()); }

inline Value operator+(const Term& a, const Term& b) { return arithmetic(Prim::Add, a, b); }
inline Value operator-(const Term& a, const Term& b) { return arithmetic(Prim::Sub, a, b); }
inline Value operator*(const Term& a, const Term& b) { return arithmetic(Prim::Mul, a, b); }
inline Value operator/(const Term& a, const Term& b) { return arithmetic(Prim::Div, a, b); }
inline Value operator%(const Term& a, const Term& b) { return arithmetic(Prim::Rem, a, b); }
inline Value operator&(Value a, Value b) { return arithmetic(Prim::And, a, b); }
inline Value operator|(Value a, Value b) { return arithmetic(Prim::Or, a, b); }
inline Value operator^(Value a, Value b) { return arithmetic(Prim::Xor, a, b); }
inline Value operator<(const Term& a, const Term& b) { return compare(Prim::Lt, a, b); }
inline Value operator<=(const Term& a, const Term& b) { return compare(Prim::Le, a, b); }
inline Value operator>(const Term& a, const Term& b) { return compare(Prim::Lt, b, a); }
inline Value operator>=(const Term& a, const Term& b) { return compare(Prim::Le, b, a); }
inline Value equal(const Term& a, const Term& b) { return compare(Prim::Eq, a, b); }
inline Value differs(const Term& a, const Term& b) { return compare(Prim::Ne, a, b); }
inline Value minimum(const Term& a, const Term& b) { return arithmetic(Prim::Min, a, b); }
inline Value maximum(const Term& a, const Term& b) { return arithmetic(Prim::Max, a, b); }
inline Value operator-(Value x) { return unary(Prim::Neg, x); }
inline Value operator~(Value x) { return unary(Prim::Not, x); }
inline Value abs(Value x) { return unary(Prim::Abs, x); }
inline Value sqrt(Value x) { return unary(Prim::Sqrt, x); }
inline Value exp(Value x) { return unary(Prim::Exp, x); }
inline Value log(Value x) { return unary(Prim::Log, x); }
inline Value log1p(Value x) { return unary(Prim::Log1p, x); }
inline Value tanh(Value x) { return unary(Prim::Tanh, x); }
inline Value normal_cdf(Value x) { return unary(Prim::NormalCdf, x); }
inline Value square(Value x) { return x * x; }
inline Value is_nan(Value x) { return differs(x, x); }
inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
inline Value clamp(Value x, const Term& low, const Term& high) {
  return minimum(maximum(x, low), high);
}

}  // namespace kiln
