// Operators over vector IR values, so that a formula reads as a formula.
//
// C++ leaves the order of a call's operands open, so two compilers may emit independent
// instructions in different orders. The values are the same.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include <cstdint>
#include <span>

namespace kiln::codegen {

// A vector of floats, integers or booleans. Integers wrap and compare as signed; a comparison of
// floats is false on NaN.
class Lanes {
 public:
  // Another vector of the same type, or a number to repeat in every lane.
  class Operand;

  Lanes(llvm::IRBuilder<>& builder, llvm::Value* value) : builder_(&builder), value_(value) {}

  llvm::IRBuilder<>& builder() const { return *builder_; }
  llvm::Value* value() const { return value_; }
  bool is_double() const { return value_->getType()->getScalarType()->isDoubleTy(); }
  int mantissa_bits() const { return is_double() ? 52 : 23; }
  int sign_position() const { return is_double() ? 63 : 31; }
  int exponent_bias() const { return is_double() ? 1023 : 127; }

  // `operand` as a vector of this type.
  Lanes like(Operand operand) const;

  // Reinterpretations between floats and integers of the same width.
  Lanes bits() const;
  Lanes as_floats() const;

  // Conversions of the value, from floats or signed integers.
  Lanes to_float() const;
  Lanes to_double() const;
  // Truncates, or extends with zeros.
  Lanes to_width(unsigned bits) const;

  Lanes operator-() const;
  Lanes operator+(Operand other) const;
  Lanes operator-(Operand other) const;
  Lanes operator*(Operand other) const;
  Lanes operator/(Operand other) const;
  Lanes operator&(Operand other) const;
  Lanes operator|(Operand other) const;
  Lanes operator^(Operand other) const;
  Lanes operator~() const;
  Lanes operator<<(int count) const;
  Lanes operator>>(int count) const;  // shifts in zeros
  Lanes signed_shift_right(int count) const;
  Lanes operator<(Operand other) const;
  Lanes operator>(Operand other) const;
  Lanes operator>=(Operand other) const;
  Lanes equals(Operand other) const;

  // This vector, with `replacement` in the lanes where `mask` is set.
  Lanes unless(Lanes mask, Operand replacement) const;

  // Both keep NaN.
  Lanes at_least(Operand bound) const;
  Lanes at_most(Operand bound) const;

  Lanes abs() const;
  Lanes trunc() const;
  // The bits of these floats with all but the sign cleared.
  Lanes sign_bit() const;
  // Negates the floats whose lane of `sign` holds a sign bit.
  Lanes flip_sign(Lanes sign) const;

 private:
  bool is_integer() const { return value_->getType()->isIntOrIntVectorTy(); }
  Lanes with(llvm::Value* value) const { return {*builder_, value}; }
  Lanes convert(llvm::Type* element) const;
  Lanes binary(llvm::Instruction::BinaryOps opcode, Operand other) const;
  Lanes compare(llvm::CmpInst::Predicate predicate, Operand other) const;

  llvm::IRBuilder<>* builder_;
  llvm::Value* value_;
};

class Lanes::Operand {
 public:
  Operand(Lanes lanes) : value_(lanes.value()) {}
  Operand(double number) : number_(number) {}

 private:
  friend class Lanes;

  llvm::Value* value_ = nullptr;
  double number_ = 0;
};

// a * b + c, rounded once where the CPU has an instruction for it, and twice elsewhere.
Lanes mul_add(Lanes a, Lanes::Operand b, Lanes::Operand c);

// The coefficients start with the constant term.
Lanes polynomial(Lanes x, std::span<const double> coefficients);

// The nearest integer to a product, found without a rounding instruction by adding a number so
// large that no fraction fits beside it.
struct Rounded {
  Lanes value;     // as floats
  Lanes low_bits;  // integers, whose bits below the mantissa's top one hold value + offset
};
Rounded round_product(Lanes x, Lanes::Operand factor, int offset = 0);

}  // namespace kiln::codegen
